// Bytes and text: `Buffer`, `TextEncoder` and `TextDecoder`.
const units = (bytes) => Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
const fromBase64 = (text) =>
  Uint8Array.fromBase64(
    text
      .replaceAll("-", "+")
      .replaceAll("_", "/")
      .replace(/[^\w+/]/g, ""),
  );
const latin1 = [(text) => Uint8Array.from(text.split(""), (unit) => unit.charCodeAt(0)), units];
const CODECS = {
  utf8: [(text) => host.encode(text.toWellFormed()), (bytes) => host.decode(bytes)],
  hex: [(text) => Uint8Array.fromHex(text.match(/^(?:[\da-f]{2})*/i)[0]), (bytes) => bytes.toHex()],
  base64: [fromBase64, (bytes) => bytes.toBase64()],
  base64url: [fromBase64, (bytes) => bytes.toBase64({ alphabet: "base64url", omitPadding: true })],
  latin1,
  binary: latin1,
  ascii: [latin1[0], (bytes) => units(bytes.map((byte) => byte & 127))],
};

function codec(encoding) {
  const name = (encoding ?? "utf8").toLowerCase().replace("-", "");
  if (Object.hasOwn(CODECS, name)) return CODECS[name];
  throw Object.assign(new TypeError(`Unknown encoding: ${encoding}`), {
    code: "ERR_UNKNOWN_ENCODING",
  });
}

// A Buffer's methods take text, bytes or one byte, then offsets, and last perhaps an encoding.
function bytesAndRange(value, rest) {
  const encoding = typeof rest.at(-1) === "string" ? rest.pop() : undefined;
  if (typeof value === "string") return [codec(encoding)[0](value), ...rest];
  return [value instanceof Uint8Array ? value : Uint8Array.of(value), ...rest];
}

class Buffer extends Uint8Array {
  static from(value, ...rest) {
    if (typeof value === "string") return new Buffer(codec(rest[0])[0](value).buffer);
    return value instanceof ArrayBuffer
      ? new Buffer(value, ...rest)
      : new Buffer(value.data ?? value);
  }

  static alloc = (size, fill = 0, encoding = "utf8") => new Buffer(size).fill(fill, encoding);
  static allocUnsafe = (size) => new Buffer(size);
  static isBuffer = (value) => value instanceof Buffer;
  static byteLength = (value, encoding) =>
    (typeof value === "string" ? Buffer.from(value, encoding) : value).byteLength;

  static concat(parts) {
    const whole = new Buffer(parts.reduce((size, part) => size + part.length, 0));
    parts.reduce((at, part) => (whole.set(part, at), at + part.length), 0);
    return whole;
  }

  toString(encoding, start, end) {
    return codec(encoding)[1](this.subarray(start, end));
  }

  toJSON() {
    return { type: "Buffer", data: [...this] };
  }

  slice(start, end) {
    return this.subarray(start, end);
  }

  fill(value, ...rest) {
    const [pattern, start = 0, end = this.length] = bytesAndRange(value, rest);
    if (pattern.length < 2) return super.fill(pattern[0] ?? 0, start, end);
    for (let at = start; at < end; at++) this[at] = pattern[(at - start) % pattern.length];
    return this;
  }

  indexOf(value, ...rest) {
    const [wanted, from = 0] = bytesAndRange(value, rest);
    const start = from < 0 ? Math.max(from + this.length, 0) : from;
    if (!wanted.length) return Math.min(start, this.length);
    let at = start - 1;
    do at = super.indexOf(wanted[0], at + 1);
    while (at >= 0 && !this.#holds(wanted, at));
    return at;
  }

  lastIndexOf(value, ...rest) {
    const [wanted, from = this.length] = bytesAndRange(value, rest);
    let at = Math.min(from < 0 ? from + this.length : from, this.length - wanted.length);
    while (at >= 0 && !this.#holds(wanted, at)) at--;
    return Math.max(at, -1);
  }

  includes(...args) {
    return this.indexOf(...args) >= 0;
  }

  #holds(bytes, at) {
    return bytes.every((byte, offset) => byte === this[at + offset]);
  }

  equals(other) {
    return this.length === other.length && this.every((byte, at) => byte === other[at]);
  }

  [Symbol.for("nodejs.util.inspect.custom")]() {
    const more = this.length - 50;
    const shown = this.subarray(0, 50)
      .toHex()
      .replace(/..(?=.)/g, "$& ");
    return `<Buffer ${shown}${more > 0 ? ` ... ${more} more byte${more > 1 ? "s" : ""}` : ""}>`;
  }
}

class TextEncoder {
  encoding = "utf-8";

  encode(text = "") {
    return CODECS.utf8[0](String(text));
  }
}

// How many bytes at the end begin a character that they do not finish.
function unfinished(bytes) {
  for (let back = 1; back <= Math.min(3, bytes.length); back++) {
    const length = Math.clz32(~(bytes.at(-back) << 24));
    if (length !== 1) return length > back ? back : 0;
  }
  return 0;
}

class TextDecoder {
  #rest = new Uint8Array();
  #atStart = true;
  #decode;

  constructor(encoding = "utf-8", { ignoreBOM = false } = {}) {
    Object.assign(this, { encoding, ignoreBOM });
    this.#decode = codec(encoding)[1];
  }

  decode(input = new Uint8Array(), { stream = false } = {}) {
    const fresh = ArrayBuffer.isView(input)
      ? new Uint8Array(input.buffer, input.byteOffset, input.byteLength)
      : new Uint8Array(input);
    const bytes = this.#rest.length ? Buffer.concat([this.#rest, fresh]) : fresh;
    const end = bytes.length - (stream ? unfinished(bytes) : 0);
    this.#rest = Uint8Array.from(bytes.subarray(end));
    const text = this.#decode(bytes.subarray(0, end));
    const marked = this.#atStart && !this.ignoreBOM && text.startsWith("\uFEFF");
    this.#atStart = !stream || (this.#atStart && !text);
    return marked ? text.slice(1) : text;
  }
}

return { Buffer, TextEncoder, TextDecoder };
