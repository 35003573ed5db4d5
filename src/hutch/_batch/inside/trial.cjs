// Load a JavaScript solution, then call it or test it. Only a trial that ends leaves a report.

function trial([kind, reportPath, source, text, args]) {
  const { writeFileSync } = require("fs"), { Script } = require("vm"), assert = require("assert");
  const { stringify } = JSON;
  const report = (word, detail = "") => writeFileSync(reportPath, `${word}\n${detail}`);

  writeFileSync(__filename, source); // in this script's place
  let solution;
  try {
    solution = new Script(source, { filename: __filename });
  } catch (error) {
    // A program that is run whole may be a module, or return at the top level.
    if (kind !== "compile" || !/import|export|await|return/.test(error.message)) report("syntax");
    throw error;
  }
  if (kind === "compile") return;
  const body = kind === "test" ? text : `return ${text}(...args)`;
  const step = new Script(`(async (...args) => {${body}\n})`, { filename: "test.js" });
  const run = step.runInThisContext();

  const own = { exports: {} }; // not `require.main`, so that a guarded main() does not run
  Object.assign(globalThis, { require, assert, __filename, __dirname });
  Object.assign(globalThis, { module: own, exports: own.exports });
  solution.runInThisContext();
  const exported = typeof own.exports === "function" && { [own.exports.name]: own.exports };
  Object.assign(globalThis, exported || own.exports);
  if (kind === "test") console.assert = assert.ok; // which would only print

  process.on("uncaughtExceptionMonitor", (error) => {
    if (kind === "test" && error?.code === "ERR_ASSERTION") report("failed");
  });
  run(...args).then((value) => {
    // Not before timers and node:test have had their turn. `process.exit` never gets here.
    if (kind === "test") return process.once("beforeExit", () => report("passed"));
    let json;
    try {
      json = stringify(value ?? null, plain);
    } catch (error) {
      return report("opaque", error.message);
    }
    report("value", json);
  });
}

function plain(key, value) {
  if (value instanceof Map) return Object.fromEntries(value);
  if (value instanceof Set) return [...value].sort((a, b) => (a > b) - (a < b));
  if (ArrayBuffer.isView(value)) return [...value];
  // JSON.stringify would quietly give null for these.
  if (typeof value === "function" || (typeof value === "number" && !Number.isFinite(value))) {
    throw new TypeError(`${typeof value === "number" ? value : "a function"}, which JSON lacks`);
  }
  return value;
}
