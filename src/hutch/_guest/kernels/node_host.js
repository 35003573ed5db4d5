// The functions that the host offers to this sandbox. Each returns a promise.
// Node loads this ahead of every program. The host adds the functions to the end of the file.
"use strict";

const fs = require("fs");

const { Buffer, JSON, Object, process } = globalThis; // a cell's declarations may hide these
const SIDE = 3;
const pending = new Map();
const queue = [];
let settings, send, socket;
let count = 0;

class HostError extends Error {
  name = "HostError";
}

function connect() {
  const kernel = globalThis.$hutch;
  if (kernel) return kernel.share(deliver);
  if (!hasSocket()) {
    throw new HostError("this process cannot reach the host; it must inherit descriptor 3");
  }
  socket = new (require("net").Socket)({ fd: SIDE });
  require("readline").createInterface({ input: socket }).on("line", onLine).on("error", () => {});
  socket.on("close", () => {
    for (const call of pending.keys()) deliver({ call, error: "HostError", message: "the host has gone" });
  });
  return (line) => socket.write(line);
}

function hasSocket() {
  try {
    return fs.fstatSync(SIDE).isSocket() && !process.channel;
  } catch {
    return false;
  }
}

function onLine(line) {
  try {
    if (line) deliver(JSON.parse(line));
  } catch {
    // Part of a reply to a process that has ended.
  }
}

function deliver(reply) {
  const settle = pending.get(reply.call);
  if (!settle) return;
  pending.delete(reply.call);
  settle(reply);
  queue.shift()?.();
  if (!pending.size) socket?.unref();
}

function offer(name) {
  return async (...args) => {
    const error = new HostError(); // made here, where the stack still has the caller
    const call = `${process.pid}-${Math.random()}-${count++}`;
    const line = `\n${JSON.stringify({ call, name, args, kwargs: {} })}\n`;
    if (Buffer.byteLength(line) > settings.max_size) {
      throw new HostError(`the arguments of ${name} are over ${settings.max_size} bytes; send less`);
    }
    send ??= connect();
    const reply = await new Promise((settle) => {
      const begin = () => (pending.set(call, settle), socket?.ref(), send(line));
      pending.size < settings.at_once ? begin() : queue.push(begin);
    });
    if (!("error" in reply)) return reply.value;
    const frames = error.stack.split("\n").filter((text, i) => i && !text.includes(__filename));
    const stack = [`${reply.error}: ${reply.message}`, ...frames].join("\n");
    throw Object.assign(error, { name: reply.error, message: reply.message, stack });
  };
}

// `import` ignores NODE_PATH. A hook costs a thread, so only a program that needs one gets it.
function allowImport() {
  const url = require("url").pathToFileURL(__filename).href;
  const hook = `export const resolve = (name, context, next) =>
    next(name === "host" ? ${JSON.stringify(url)} : name, context);`;
  try {
    const program = fs.readFileSync(process.argv[1], "utf8");
    if (/\b(from|import\s*\()\s*["']host["']/.test(program)) {
      require("module").register(`data:text/javascript,${encodeURIComponent(hook)}`);
    }
  } catch {
    // There is no script, or this Node has no hooks.
  }
}

function configure(given) {
  settings = given;
  Object.defineProperty(globalThis, "host", { value: exports, writable: true, configurable: true });
  if (require("worker_threads").isMainThread) allowImport();
}

exports.HostError = HostError;
