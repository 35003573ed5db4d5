const { inspect, format } = use("inspect");
const CUSTOM = Symbol.for("nodejs.util.promisify.custom");

function promisify(original) {
  return (
    original[CUSTOM] ??
    function (...args) {
      return new Promise((resolve, reject) =>
        original.call(this, ...args, (error, value) => (error ? reject(error) : resolve(value))),
      );
    }
  );
}

return {
  inspect,
  format,
  promisify: Object.assign(promisify, { custom: CUSTOM }),
  inherits: (child, parent) => void Object.setPrototypeOf(child.prototype, parent.prototype),
  isDeepStrictEqual: (a, b) => use("equality")(a, b, true),
  TextEncoder: use("buffer").TextEncoder,
  TextDecoder: use("buffer").TextDecoder,
};
