const isAbsolute = (path) => path.startsWith("/");
const trimmed = (path) => path.replace(/(?<=.)\/+$/s, "");
const namesIn = (path) => path.split("/").filter(Boolean);

function normalize(path) {
  const names = [];
  for (const name of namesIn(path)) {
    if (name === ".." && names.length && names.at(-1) !== "..") names.pop();
    else if (name !== "." && !(name === ".." && isAbsolute(path))) names.push(name);
  }
  const body = names.join("/") || (isAbsolute(path) ? "" : ".");
  return `${isAbsolute(path) ? "/" : ""}${body}${body && path.endsWith("/") ? "/" : ""}`;
}

const join = (...parts) => normalize(parts.filter((part) => part !== "").join("/"));
const resolve = (...parts) =>
  trimmed(
    parts.reduce(
      (base, part) => (isAbsolute(part) ? join(part) : join(base, part)),
      host.settings.cwd,
    ),
  );

function dirname(path) {
  const at = trimmed(path).lastIndexOf("/");
  return at < 0 ? "." : path.slice(0, at) || "/";
}

function basename(path, ending) {
  const name = namesIn(path).at(-1) ?? "";
  return ending && name !== ending && name.endsWith(ending) ? name.slice(0, -ending.length) : name;
}

const extname = (path) =>
  basename(path) === ".." ? "" : (basename(path).match(/(?<=.)\.[^.]*$/s)?.[0] ?? "");

function relative(from, to) {
  const [start, goal] = [from, to].map((path) => namesIn(resolve(path)));
  while (start.length && start[0] === goal[0]) (start.shift(), goal.shift());
  return [...start.fill(".."), ...goal].join("/");
}

function parse(path) {
  const [root, ext] = [isAbsolute(path) ? "/" : "", extname(path)];
  return {
    root,
    dir: trimmed(path).includes("/") ? dirname(path) : "",
    base: basename(path),
    ext,
    name: basename(path, ext),
  };
}

const path = {
  sep: "/",
  delimiter: ":",
  isAbsolute,
  normalize,
  join,
  resolve,
  dirname,
  basename,
  extname,
  relative,
  parse,
};
return Object.assign(path, { posix: path });
