function clone(value, seen) {
  if (typeof value === "function" || typeof value === "symbol") {
    throw new DOMException(`${String(value)} could not be cloned.`, "DataCloneError");
  }
  if (Object(value) !== value) return value;
  if (seen.has(value)) return seen.get(value);
  const keep = (copy) => (seen.set(value, copy), copy);
  if (value instanceof Date || value instanceof RegExp) return keep(new value.constructor(value));
  if (value instanceof ArrayBuffer) return keep(value.slice(0));
  if (ArrayBuffer.isView(value)) {
    const type = globalThis[value[Symbol.toStringTag]];
    return keep(
      new type(clone(value.buffer, seen), value.byteOffset, value.length ?? value.byteLength),
    );
  }
  if (value instanceof Error)
    return keep(
      Object.assign(new (globalThis[value.name] ?? Error)(value.message), { stack: value.stack }),
    );
  const copy = keep(
    value instanceof Map
      ? new Map()
      : value instanceof Set
        ? new Set()
        : Array.isArray(value)
          ? new Array(value.length)
          : {},
  );
  if (copy instanceof Map)
    value.forEach((each, key) => copy.set(clone(key, seen), clone(each, seen)));
  else if (copy instanceof Set) value.forEach((each) => copy.add(clone(each, seen)));
  else
    for (const key of Object.keys(value))
      Object.defineProperty(copy, key, {
        value: clone(value[key], seen),
        writable: true,
        enumerable: true,
        configurable: true,
      });
  return copy;
}

return { structuredClone: (value) => clone(value, new Map()) };
