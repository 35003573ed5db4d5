const log = console.log;
const { setTimeout: sleep } = require("timers/promises");
process.on("exit", (code) => log("exit", code));
process.on("unhandledRejection", (reason) => log("unheard", reason));
process.on("uncaughtException", (error) => log("uncaught", error.message));
Promise.resolve().then(() => log("promise"));
queueMicrotask(() => log("microtask"));
process.nextTick((word) => log(word), "tick");
Promise.reject("this");
const heardInTime = Promise.reject("that");
queueMicrotask(() => heardInTime.catch(log));
clearTimeout(setTimeout(log, 1, "cleared"));

async function main() {
  for (let n = 0; n < 3000; n++) await Promise.reject(n).catch(() => {});
  await sleep(5);
  setTimeout(() => (log("first"), Promise.resolve().then(() => log("between"))), 5);
  setTimeout(log, 5, "second");
  await sleep(20);
  let turns = 0;
  await new Promise((done) => {
    const timer = setInterval(() => ++turns === 3 && (clearInterval(timer), done()), 1);
  });
  const began = Date.now();
  log(turns, await sleep(30, "slept"), Date.now() - began >= 25);
  setImmediate(() => { throw new Error("boom"); });
  process.exitCode = 9;
}
main();
log("sync");
