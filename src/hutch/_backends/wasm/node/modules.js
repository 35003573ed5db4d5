// Running the main program, and `require` and `import`.
const { main: mainFile, cwd } = host.settings;
const OFFERED = `assert assert/strict buffer console crypto events fs fs/promises os path perf_hooks
  process readline readline/promises timers timers/promises util`.split(/\s+/);
const INTERNAL = Symbol.for("hutch.require");
const UNSETTLED = 13; // Node's exit code for a top-level await that never ends
const cache = Object.create(null);
let main, mainSource, importProblem;
let waiting = false;

const folderOf = (file) => file.slice(0, file.lastIndexOf("/")) || "/";
const isFile = (file) => use("fs").statSync(file, { throwIfNoEntry: false })?.isFile();
const clean = (source) => source.replace(/^\uFEFF?(#!.*)?/, "");
const sourceOf = (file) =>
  file === mainFile ? mainSource : clean(use("fs").readFileSync(file, "utf8"));

function builtinName(request) {
  const name = request.replace(/^node:/, "");
  if (OFFERED.includes(name) || (name === "host" && host.settings.host)) return `node:${name}`;
}

function builtin(id) {
  const [name, part] = id.slice("node:".length).split("/");
  if (name === "perf_hooks") return { performance };
  return part ? use(name)[part] : use(name);
}

function resolve(request, folder, condition) {
  const found =
    builtinName(request) ?? search(request.replace(/^file:\/\//, ""), folder, condition);
  if (found) return found;
  const hint = /^[./]/.test(request) ? "" : `; the wasm backend has only ${OFFERED.join(", ")}`;
  throw Object.assign(new Error(`Cannot find module '${request}'${hint}`), {
    code: "MODULE_NOT_FOUND",
  });
}

function search(request, folder, condition) {
  const path = use("path");
  if (/^(\/|\.\.?(\/|$))/.test(request)) return entryAt(path.resolve(folder, request));
  const [, name, rest] = request.match(/^((?:@[^/]*\/)?[^/]*)(.*)/s);
  for (; ; folder = folderOf(folder)) {
    const home = path.join(folder, "node_modules", name);
    const { exports } = manifestIn(home);
    const target = chooseExport(exports?.[`.${rest}`] ?? (rest ? undefined : exports), condition);
    const found = entryAt(path.join(home, target ?? rest));
    if (found || folder === "/") return found;
  }
}

function chooseExport(choice, condition) {
  if (typeof choice !== "object" || choice === null) return choice;
  const fits = ([key]) => [condition, "node", "default"].includes(key) || Array.isArray(choice);
  return chooseExport(Object.entries(choice).find(fits)?.[1], condition);
}

function manifestIn(folder) {
  return isFile(`${folder}/package.json`) ? JSON.parse(sourceOf(`${folder}/package.json`)) : {};
}

function entryAt(base) {
  const named = (stem) =>
    ["", ".js", ".json", "/index.js"].map((ending) => stem + ending).find(isFile);
  const { main } = isFile(base) ? {} : manifestIn(base);
  return (main && named(use("path").join(base, main))) || named(base);
}

// QuickJS calls all such code "<input>", so a stack's line number has to tell the files apart.
function compile(file) {
  const source = sourceOf(file);
  const start = loop.lines;
  loop.sources.push({ name: file, line: start + 1 });
  loop.lines += [..."\n\r\u2028\u2029"].reduce((sum, end) => sum + source.split(end).length, 0);
  const heading = "(function (exports, require, module, __filename, __dirname) {";
  return loop.compile(`${"\n".repeat(start)}${heading}\n${source}\n})`);
}

// As Node tells the two kinds apart. Returns nothing for an ES module.
function asCommonJS(file) {
  if (file.endsWith(".mjs")) return;
  if (file.endsWith(".json"))
    return (exports, require, module) => (module.exports = JSON.parse(sourceOf(file)));
  try {
    return compile(file);
  } catch (error) {
    if (file.endsWith(".cjs") || !/\b(import|export|await)\b/.test(sourceOf(file))) throw error;
  }
}

function instantiate(file, body) {
  const module = (cache[file] = { id: file, filename: file, exports: {}, loaded: false });
  if (file === mainFile) main = module;
  const find = (request) => resolve(request, folderOf(file), "require");
  module.require = Object.assign((request) => load(find(request)), { main, cache, resolve: find });
  try {
    body.call(module.exports, module.exports, module.require, module, file, folderOf(file));
    module.loaded = true;
  } finally {
    if (!module.loaded) delete cache[file];
  }
  return module.exports;
}

function load(id) {
  if (id.startsWith("node:")) return builtin(id);
  if (id in cache) return cache[id].exports;
  const body = asCommonJS(id);
  if (body) return instantiate(id, body);
  throw Object.assign(new Error(`${id} is an ES module; use import`), { code: "ERR_REQUIRE_ESM" });
}

// The engine learns only that these failed, so the reason is kept for the report.
const forEngine =
  (answer) =>
  (...args) => {
    try {
      return answer(...args);
    } catch (error) {
      importProblem = error;
      return 0;
    }
  };

function importedSource(id) {
  const body = id.startsWith("node:") || id in cache ? null : asCommonJS(id);
  if (body === undefined) {
    const meta = { url: `file://${id}`, filename: id, dirname: folderOf(id) };
    const source = sourceOf(id);
    return source.includes("import.meta")
      ? `Object.assign(import.meta, ${JSON.stringify(meta)});${source}`
      : source;
  }
  const exports = body ? instantiate(id, body) : load(id);
  const names = Object.keys(Object(exports)).filter(
    (name) => name !== "default" && /^[\w$]+$/.test(name),
  );
  Object.defineProperty(globalThis, INTERNAL, { value: load, configurable: true });
  return [
    `const all = globalThis[Symbol.for("${INTERNAL.description}")](${JSON.stringify(id)});`,
    "export default all;",
    ...names.map(
      (name, index) => `const _${index} = all["${name}"]; export { _${index} as "${name}" };`,
    ),
  ].join("\n");
}

function runMain() {
  mainSource = clean(host.program());
  const body = asCommonJS(mainFile);
  if (body) return void instantiate(mainFile, body);
  waiting = true;
  const failed = (error) =>
    /^Error (resolving|loading) module/.test(error?.message) && importProblem;
  import(mainFile).then(
    () => (waiting = false),
    (error) => ((waiting = false), loop.uncaught(failed(error) || error)),
  );
}

return {
  runMain,
  resolveImport: forEngine((base, name) =>
    name === mainFile ? name : resolve(name, base.startsWith("/") ? folderOf(base) : cwd, "import"),
  ),
  loadImport: forEngine(importedSource),
  finish: () => loop.exit(waiting ? UNSETTLED : undefined),
};
