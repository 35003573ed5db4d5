// Load a JavaScript solution, then call it or test it. Only a run that finishes leaves a report.
// This runs on Node and on QuickJS, which has no `vm`.

// JSON.stringify cannot write a BigInt, so each goes through it as a marked string.
const MARK = `bigint${Math.random().toString(36).slice(2)}:`;
const MARKED_BIGINT = new RegExp(`"${MARK}(-?\\d+)"`, "g");

function run_harness([kind, reportPath, source, text, args]) {
  const { writeFileSync } = require("fs"), assert = require("assert");
  const { stringify } = JSON, exit = process.exit.bind(process), evaluate = eval;
  const report = (status, detail = "") => writeFileSync(reportPath, `${status}\n${detail}`);

  writeFileSync(__filename, source); // in this script's place
  try {
    Function(source.replace(/^#!/, "//"));
  } catch (error) {
    // A program that is run whole may be a module.
    if (kind !== "compile" || !/^\s*(import|export)\b|\bawait\b/m.test(source)) report("syntax");
    throw error;
  }
  if (kind === "compile") return;

  let finished = false, leftEarly = false, caught;
  const leave = (process.exit = (code) => ((leftEarly = true), exit(code)));
  const check = (error) => kind === "test" && error?.code === "ERR_ASSERTION" && report("failed");
  const fail = (error) => {
    check(error);
    console.error(error);
    leave(1);
  };
  // At exit, so that the test's timers have run.
  process.on("exit", (code) => (code ? check(caught) : finished && !leftEarly && report("passed")));
  // Node's test runner catches what its tests throw, and only sets the exit code.
  if (kind === "test" && /require\(.node:test.\)/.test(text)) {
    require("node:test").afterEach(({ error }) => void (caught ??= error?.cause));
  }

  const own = { exports: {} }; // not `require.main`, so that a guarded main() does not run
  Object.assign(globalThis, { require, assert, __filename, __dirname });
  Object.assign(globalThis, { module: own, exports: own.exports });
  const body = kind === "test" ? text : `return ${text}(...arguments)`;
  // In one piece with the solution, or it would not see names that `let` and `const` declare.
  const step = evaluate(`${source}\n;(async function () {${body}\n})\n//# sourceURL=main.js`);
  const exported = typeof own.exports === "function" && { [own.exports.name]: own.exports };
  Object.assign(globalThis, exported || own.exports);
  if (kind === "test") console.assert = assert.ok; // which would only print

  process.on("uncaughtException", fail);
  process.on("unhandledRejection", fail);
  step(...args).then((value) => {
    if ((finished = kind === "test")) return;
    let json;
    try {
      json = stringify(value ?? null, plain).replace(MARKED_BIGINT, "$1");
    } catch (error) {
      return report("opaque", error.message);
    }
    report("value", json);
  });
}

function plain(key, value) {
  if (typeof value === "bigint") return MARK + value;
  if (value instanceof Map) return Object.fromEntries(value);
  if (value instanceof Set) return [...value].sort((a, b) => (a > b) - (a < b));
  if (ArrayBuffer.isView(value)) return [...value];
  // JSON.stringify would quietly give null for these.
  if (typeof value === "function" || (typeof value === "number" && !Number.isFinite(value))) {
    throw new TypeError(`${typeof value === "number" ? value : "a function"}, which JSON lacks`);
  }
  return value;
}
