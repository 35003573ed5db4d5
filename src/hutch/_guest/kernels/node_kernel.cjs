// Runs cells of JavaScript. Requests and reports both use descriptor 3.
//
// Cells go through the inspector, as in a browser's console. That gives top-level `await`, and
// lets a cell declare a `const` again, without rewriting the code.
"use strict";

const { createHook } = require("async_hooks");
const fs = require("fs");
const inspector = require("inspector");
const Module = require("module");
const net = require("net");
const path = require("path");
const { Writable } = require("stream");
const util = require("util");
const vm = require("vm");

// A cell's declarations may hide these.
const { Buffer, Error, JSON, Math, Object, String, console, process } = globalThis;
const { parse, stringify } = JSON;
const { stdout, stderr } = process;
const SIDE = 3;
const LONGEST_ERROR = 50_000;
const SIGNATURES = { "image/png": "89504e47", "image/jpeg": "ffd8ff", "image/gif": "47494638" };
const BINARY = [...Object.keys(SIGNATURES), "image/webp", "application/pdf"];
const IMPORT_CALL = /(?<![\w$.])import(?=\s*\()/g;
const IMPORT_STATEMENT =
  /(?<=^|;)[ \t]*import\s*(?:([\w$\s,{}*]{1,2000}?)\s*from\s*)?("[^"\n]+"|'[^'\n]+');?/gm;

const socket = new net.Socket({ fd: SIDE });
const session = new inspector.Session();
const guarded = new vm.Script("$hutch.step()", __filename);
const kernel = { step: null, caught: null, deliver: null, share };
const timers = new Set(); // that the running cell has set
const finished = new Set(); // Node's own streams hide that they have been ended
let cellRequest = null; // of the cell that is running

function send(line) {
  writeAll(SIDE, Buffer.from(line));
}

function writeAll(fd, bytes) {
  for (let sent = 0; sent < bytes.length; ) sent += fs.writeSync(fd, bytes, sent);
}

// A stream that a cell has ended, or that was interrupted as it wrote, never writes again.
function restoreStream(name, fd) {
  const old = process[name];
  const isStuck = old.writableLength || old.writableCorked;
  if (!isStuck && !old.writableEnded && !old.destroyed && !finished.has(old)) return;
  const value = new Writable({ write: (bytes, _, done) => (writeAll(fd, bytes), done()) });
  Object.defineProperty(process, name, { value: Object.assign(value, { fd }), configurable: true });
  console[`_${name}`] = value;
}

function report(say, details) {
  send(`\n${stringify({ say, cell: cellRequest?.cell, ...details })}\n`);
}

// For the `host` module, whose replies come on the same socket.
function share(deliver) {
  kernel.deliver = deliver;
  return send;
}

function run(given) {
  const mine = (cellRequest = given);
  const finish = (describe) => {
    if (cellRequest !== mine) return; // it was interrupted, and has ended later by itself
    try {
      report("done", describe());
    } catch (error) {
      report("done", failure(error));
    }
    cellRequest = null;
    timers.clear();
  };
  mine.fail = (error) => finish(() => failure(error));
  const succeed = (value) => finish(() => success(value));
  kernel.step = () => {
    restoreStream("stdout", 1);
    restoreStream("stderr", 2);
    report("began");
    addNewPackages(mine.additions ?? []);
    for (const [name, value] of Object.entries(mine.variables)) assign(name, value);
    evaluate(withoutImports(asExpression(mine.code)), mine.cell, (thrown, value) => {
      // From a fresh stack: an interrupt cannot then cut the report short.
      process.nextTick(() => {
        if (thrown) mine.fail(value);
        else if (util.types.isPromise(value)) value.then(succeed, mine.fail);
        else succeed(value);
      });
    });
  };
  try {
    guarded.runInThisContext({ breakOnSigint: true, displayErrors: false });
  } catch (error) {
    mine.fail(error?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED" ? interruption() : error);
  }
}

// Make the packages installed since this process started loadable.
function addNewPackages(additions) {
  for (const [name, more, separator] of additions) {
    if (process.env[name]?.includes(more)) continue;
    process.env[name] = [more, process.env[name]].filter(Boolean).join(separator);
    if (name === "NODE_PATH") Module._initPaths();
    if (name === "NODE_OPTIONS") require(parse(more.slice("--require ".length)));
  }
}

// By assignment, as a global property would be hidden by an earlier cell's `let`.
function assign(name, value) {
  kernel.caught = value;
  try {
    vm.runInThisContext(`${name} = $hutch.caught`, { displayErrors: false });
  } catch (error) {
    if (error.name === "SyntaxError") throw error; // a reserved word
    session.post("Runtime.evaluate", { expression: `const ${name} = $hutch.caught`, replMode: true });
  }
}

function evaluate(code, cell, then) {
  const expression = `${code}\n//# sourceURL=<cell-${cell}>`;
  const request = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
  session.post("Runtime.evaluate", request, (error, answer) => {
    if (error) return then(true, error.message.includes("terminated") ? interruption() : error);
    const problem = answer.exceptionDetails;
    const value = fetchValue(problem?.exception ?? answer.result);
    if (problem?.exception?.className === "SyntaxError" && !`${value.stack}`.includes("<cell-")) {
      const line = code.split("\n")[problem.lineNumber] ?? "";
      value.stack = `<cell-${cell}>:${problem.lineNumber + 1}\n${line}\n${value}`;
    }
    then(problem !== undefined, value);
  });
}

// From the inspector's description of a value to the value itself.
function fetchValue({ objectId, unserializableValue, value }) {
  if (unserializableValue) return vm.runInThisContext(unserializableValue);
  if (!objectId) return value;
  const functionDeclaration = "(it) => { $hutch.caught = it; }";
  session.post("Runtime.callFunctionOn", { objectId, functionDeclaration, arguments: [{ objectId }] });
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  const { caught } = kernel;
  kernel.caught = null;
  return caught;
}

// The inspector can load no module, so `import` becomes a call of `$mport`.
function withoutImports(code) {
  if (!code.includes("import")) return code;
  return rewrite(parses(code) ? code : rewrite(code, IMPORT_STATEMENT), IMPORT_CALL);
}

function rewrite(code, pattern) {
  const matches = [...code.matchAll(pattern)];
  const rewritten = (replacement) => {
    let index = 0;
    return code.replace(pattern, () => replacement(matches[index++]));
  };
  // It is only text, in a string or a comment, if the code still parses with "@" in its place.
  const isText = (it) => parses(rewritten((each) => (each === it ? "@" : asCall(each))));
  return rewritten((each) => (isText(each) ? each[0] : asCall(each)));
}

function asCall([whole, names = "", source]) {
  if (!source) return "$mport";
  const named = /{([^]*)}/.exec(names)?.[1].replace(/\s+as\s+/g, ": ");
  const namespace = /\*\s*as\s+([\w$]+)/.exec(names)?.[1];
  const standard = /^[\w$]+/.exec(names)?.[0];
  const targets = [named && `{${named}}`, namespace, standard && `{default: ${standard}}`];
  const declarations = targets.filter(Boolean).map((it) => `const ${it} = await $mport(${source});`);
  const text = declarations.join(" ").replace(/\n/g, " ") || `void (await $mport(${source}));`;
  return text + "\n".repeat(whole.split("\n").length - 1);
}

// `import()`, as a file in the workspace would have it.
function importer(filename) {
  const file = new Module(filename);
  file._compile("module.exports = (name) => import(name);", filename);
  const hostModule = () => ({ default: globalThis.host, ...globalThis.host });
  return async (name) => (name === "host" && globalThis.host ? hostModule() : file.exports(name));
}

// As in a console, `{a: 1}` is an object and not a block.
function asExpression(code) {
  return /^\s*{[^]*}\s*$/.test(code) && parses(`(${code})`) ? `(${code})` : code;
}

function parses(code) {
  try {
    new vm.Script(`async () => {${code}\n}`);
    return true;
  } catch {
    return false;
  }
}

function success(value) {
  if (value === undefined) return { exit_code: 0 };
  const text = util.inspect(value, { depth: 4, maxStringLength: null });
  const half = Math.ceil(cellRequest.max_text / 2) + 1;
  if (text.length > 2 * half) {
    const kept = text.slice(0, half) + text.slice(-half);
    return { exit_code: 0, value: kept, value_cut: text.length - kept.length };
  }
  return { exit_code: 0, value: text, json: asJson(value) };
}

function asJson(value) {
  try {
    const json = stringify(value);
    return json.length <= cellRequest.max_rich / 4 ? json : undefined;
  } catch {
    return undefined;
  }
}

function failure(error) {
  const short = (text) => String(text).slice(0, LONGEST_ERROR);
  try {
    if (!util.types.isNativeError(error) && !(error instanceof Error)) {
      const message = short(typeof error === "string" ? error : util.inspect(error));
      return { exit_code: 1, error: { name: "Error", message, traceback: `Uncaught ${message}\n` } };
    }
    const [name, message, traceback] = [error.name, error.message, usersLines(error)].map(short);
    return { exit_code: 1, error: { name, message, traceback } };
  } catch {
    return { exit_code: 1, error: { name: "Error", message: "", traceback: "Error\n" } };
  }
}

function usersLines(error) {
  const lines = String(error.stack ?? error).split("\n");
  const isFrame = (line) => /^\s+at /.test(line);
  const last = lines.findLastIndex((line) => isFrame(line) && line.includes("<cell-"));
  const kept = lines.filter((line, i) => !isFrame(line) || (i <= last && !line.includes(__filename)));
  return `${kept.join("\n")}\n`;
}

// Nothing can cancel an `await`, but a loop that sleeps ends with its timer.
function interruption() {
  for (const timer of timers) {
    if (timer.hasRef()) (timer.refresh ? clearTimeout : clearImmediate)(timer);
  }
  return Object.assign(new Error(), { name: "Interrupted", stack: "Interrupted" });
}

// Add a value to the cell's outputs: an image's bytes, data of the type given, or else text.
function display(value, mime) {
  if (!cellRequest) return;
  const isBytes = util.types.isArrayBufferView(value);
  const bytes = isBytes && Buffer.from(value.buffer, value.byteOffset, value.byteLength);
  const start = isBytes ? bytes.toString("hex", 0, 4) : "";
  mime ??= Object.keys(SIGNATURES).find((each) => start.startsWith(SIGNATURES[each]));
  let data = value;
  if (isBytes && mime) data = bytes.toString(BINARY.includes(mime) ? "base64" : "utf8");
  else if (typeof value !== "string") data = mime ? stringify(value) : util.inspect(value);
  const fits = data.length <= (cellRequest.max_rich * 4) / 3;
  report("output", fits ? { mime: mime ?? "text/plain", data } : {});
}

function trackTimer(_id, type, _trigger, timer) {
  if (!cellRequest || (type !== "Timeout" && type !== "Immediate")) return;
  if (timers.size % 1024 === 0) timers.forEach((each) => each._destroyed && timers.delete(each));
  timers.add(timer);
}

function onStrayError(error) {
  if (cellRequest) cellRequest.fail(error);
}

function listen() {
  let unread = [];
  socket.setEncoding("utf8").on("data", (text) => {
    const lines = text.split("\n");
    unread.push(lines.shift());
    for (const next of lines) {
      const line = unread.join("");
      unread = [next];
      const message = line && parse(line);
      if (message.call) kernel.deliver?.(message);
      else if (message) run(message);
    }
  });
  socket.on("close", () => process.exit(1));
}

// Output must have left the process by the time that a report says the cell is over.
for (const stream of [stdout, stderr, socket]) stream._handle?.setBlocking?.(true);
for (const stream of [stdout, stderr]) stream.once("finish", () => finished.add(stream));
Object.defineProperty(globalThis, "$hutch", { value: kernel });
Object.defineProperty(globalThis, "$mport", { value: importer(path.resolve("cell.js")) });
globalThis.require = Module.createRequire(path.resolve("cell.js"));
globalThis.display = display;
process.argv.length = 1;
process.on("SIGINT", () => cellRequest?.fail(interruption()));
process.on("uncaughtException", onStrayError);
process.on("unhandledRejection", onStrayError);
createHook({ init: trackTimer }).enable();
session.connect();
listen();
report("ready");
