// Part of each Node layer. `require` finds the layer by NODE_PATH, but `import` ignores that.
"use strict";

const Module = require("module");
const parentURL = require("url").pathToFileURL(__filename).href;

function retry(error, name, context, next) {
  const isPackage = !/^([./#]|[a-z]+:)/.test(name);
  if (error?.code !== "ERR_MODULE_NOT_FOUND" || !isPackage) throw error;
  return next(name, { ...context, parentURL });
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
  // Before Node 22.15, hooks have a thread of their own.
  const hooks = `const parentURL = ${JSON.stringify(parentURL)}; ${retry}
    export const resolve = (name, context, next) =>
      Promise.resolve(next(name, context)).catch((error) => retry(error, name, context, next));`;
  Module.register(`data:text/javascript,${encodeURIComponent(hooks)}`);
}
