// Deep equality, as `assert` defines it.
const isObject = (value) => typeof value === "object" && value !== null;
const kindOf = (value) => Object.prototype.toString.call(value);

// What an object holds besides its enumerable properties.
function internalState(value) {
  if (value instanceof Error) return [value.name, value.message];
  if (value instanceof RegExp) return [String(value)];
  if (value instanceof ArrayBuffer) return [new Uint8Array(value).toHex()];
  if (value instanceof DataView)
    return [new Uint8Array(value.buffer, value.byteOffset, value.byteLength).toHex()];
  if ([Date, Number, String, Boolean, BigInt, Symbol].some((type) => value instanceof type))
    return [value.valueOf()];
  if (value instanceof Map || value instanceof Set) return [value.size];
  return Array.isArray(value) ? [value.length] : [];
}

function equal(a, b, strict, open = []) {
  if (Object.is(a, b)) return true;
  if (!isObject(a) || !isObject(b)) return !strict && !isObject(a) && !isObject(b) && a == b;
  if (kindOf(a) !== kindOf(b) || (strict && Object.getPrototypeOf(a) !== Object.getPrototypeOf(b)))
    return false;
  if (open.some(([left, right]) => left === a && right === b)) return true;
  const within = [...open, [a, b]];
  const same = (left, right) => equal(left, right, strict, within);
  const theirs = internalState(b);
  if (!internalState(a).every((part, at) => Object.is(part, theirs[at]))) return false;

  const owns = (value, key) => Object.prototype.propertyIsEnumerable.call(value, key);
  const keysOf = (value) =>
    strict ? Reflect.ownKeys(value).filter((key) => owns(value, key)) : Object.keys(value);
  const keys = keysOf(a);
  if (
    keys.length !== keysOf(b).length ||
    !keys.every((key) => owns(b, key) && same(a[key], b[key]))
  )
    return false;
  if (!(a instanceof Map || a instanceof Set)) return true;

  const unmatched = new Map(b.entries());
  return a.entries().every(([key, value]) => {
    const fits = ([other, its]) => same(key, other) && same(value, its);
    const match =
      unmatched.has(key) && fits([key, unmatched.get(key)])
        ? [key]
        : unmatched.entries().find(fits);
    return match && unmatched.delete(match[0]);
  });
}

return equal;
