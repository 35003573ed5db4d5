// Part of each Node layer. `require` finds the layer by NODE_PATH, but `import` ignores that.
"use strict";

const fs = require("fs");
const Module = require("module");
const parentURL = require("url").pathToFileURL(__filename).href;

function retry(error, name, context, next) {
  const isPackage = !/^([./#]|[a-z]+:)/.test(name);
  if (error?.code !== "ERR_MODULE_NOT_FOUND" || !isPackage) throw error;
  return next(name, { ...context, parentURL });
}

function hookInThread() {
  const hooks = `const parentURL = ${JSON.stringify(parentURL)}; ${retry}
    export const resolve = (name, context, next) =>
      Promise.resolve(next(name, context)).catch((error) => retry(error, name, context, next));`;
  Module.register(`data:text/javascript,${encodeURIComponent(hooks)}`);
}

// The thread doubles Node's start-up time, so it waits for a file that might import something.
function hookOnceNeeded() {
  const mayImport = /\b(import|export)\b/;
  let main = "import"; // if it is unknown
  try {
    if (fs.statSync(process.argv[1]).isFile()) main = fs.readFileSync(process.argv[1], "latin1");
  } catch {}
  const inOptions = /--import|\b(import|from)\s*\(?\s*["'`]/.test(process.execArgv.join(" "));
  let hooked = inOptions || mayImport.test(main);
  if (hooked) return hookInThread();
  const { _compile } = Module.prototype;
  Module.prototype._compile = function (source, file, ...rest) {
    if (!hooked && !String(file).startsWith(__dirname) && (hooked = mayImport.test(source))) {
      hookInThread();
    }
    return _compile.call(this, source, file, ...rest);
  };
}

if (Module.registerHooks) {
  Module.registerHooks({
    resolve(name, context, next) {
      try {
        return next(name, context);
      } catch (error) {
        return retry(error, name, context, next);
      }
    },
  });
} else if (Module.register && require("worker_threads").isMainThread) {
  hookOnceNeeded(); // before Node 22.15
}
