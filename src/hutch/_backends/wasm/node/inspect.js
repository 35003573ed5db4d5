// Values as text, laid out as Node lays them out.
const CUSTOM = Symbol.for("nodejs.util.inspect.custom");
const DEFAULTS = {
  depth: 2,
  breakLength: 80,
  maxArrayLength: 100,
  maxStringLength: 10000,
  compact: 3,
};
const ESCAPES = { "\b": "\\b", "\t": "\\t", "\n": "\\n", "\f": "\\f", "\r": "\\r", "\\": "\\\\" };
const BOXES = [Number, String, Boolean, BigInt, Symbol];

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const isObject = (value) => Object(value) === value;
const isTyped = (value) => ArrayBuffer.isView(value) && !(value instanceof DataView);
const isIndex = (key) => typeof key === "string" && /^(0|[1-9]\d*)$/.test(key);

function holds(type, method, value) {
  try {
    return value instanceof type && (type.prototype[method].call(value), true);
  } catch {
    return false;
  }
}

function quoted(text) {
  const mark =
    ["'", '"', "`"].find(
      (each) => !text.includes(each) && !(each === "`" && text.includes("${")),
    ) ?? "'";
  const escape = (character) => {
    const code = character.charCodeAt(0).toString(16).toUpperCase();
    if (character === "'") return mark === "'" ? "\\'" : "'";
    return (
      ESCAPES[character] ??
      (code.length > 2 ? `\\u${code.toLowerCase()}` : `\\x${code.padStart(2, "0")}`)
    );
  };
  return mark + text.replace(/[\0-\x1f\x7f-\x9f\\'\ud800-\udfff]/gu, escape) + mark;
}

function primitive(value) {
  if (typeof value === "string") return quoted(value);
  if (typeof value === "bigint") return `${value}n`;
  return Object.is(value, -0) ? "-0" : String(value);
}

function constructorName(value) {
  for (let at = value; at; at = Object.getPrototypeOf(at)) {
    const maker = Object.getOwnPropertyDescriptor(at, "constructor")?.value;
    if (typeof maker === "function" && maker.name && maker.prototype && value instanceof maker)
      return maker.name;
  }
  return null;
}

function functionLabel(value) {
  if (/^class\b/.test(Function.prototype.toString.call(value))) {
    const parent = Object.getPrototypeOf(value).name;
    return `[class ${value.name || "(anonymous)"}${parent ? ` extends ${parent}` : ""}]`;
  }
  return `[${constructorName(value) ?? "Function"}${value.name ? `: ${value.name}` : " (anonymous)"}]`;
}

function errorLabel(error) {
  // The stack was written before a subclass could set the name.
  const frames = String(error.stack ?? "").match(/(\n {4}at .*)+$/)?.[0];
  const maker = constructorName(error);
  const name = error.name === "Error" && maker?.endsWith("Error") ? maker : error.name;
  const heading = Error.prototype.toString.call({ name, message: error.message });
  return frames ? heading + frames : `[${heading}]`;
}

class Inspection {
  ancestors = [];
  circular = [];
  margin = 0;
  lastLevel = 0; // of the object that was opened last

  constructor(options) {
    this.options = options;
  }

  show(value, level) {
    if (!isObject(value)) return typeof value === "string" ? this.text(value) : primitive(value);
    if (typeof value[CUSTOM] === "function" && value.constructor?.prototype !== value) {
      const own = value[CUSTOM](
        this.options.depth - level,
        { ...this.options, stylize: String },
        inspect,
      );
      if (typeof own === "string") return this.indented(own);
      if (own !== value) return this.show(own, level);
    }
    if (!this.ancestors.includes(value)) return this.object(value, level);
    if (!this.circular.includes(value)) this.circular.push(value);
    return `[Circular *${this.circular.indexOf(value) + 1}]`;
  }

  indented(text) {
    return text.replaceAll("\n", `\n${" ".repeat(this.margin)}`);
  }

  inner(value, level) {
    this.margin += 2;
    const text = this.show(value, level + 1);
    this.margin -= 2;
    return text;
  }

  text(value) {
    const { maxStringLength, breakLength } = this.options;
    const cut = value.length - maxStringLength;
    const kept = value.slice(0, maxStringLength);
    const long = kept.length > 16 && kept.length > breakLength - this.margin - 4;
    const shown = (long ? kept.split(/(?<=\n)/) : [kept]).map(quoted).join(this.indented(" +\n  "));
    return cut > 0 ? `${shown}... ${plural(cut, "more character")}` : shown;
  }

  // What stands before the braces, and the items within them that are not properties.
  describe(value, level, title) {
    const some = (count, items) => {
      const shown = items.take(Math.min(this.options.maxArrayLength, 2 ** 32)).toArray();
      return count > shown.length
        ? [...shown, `... ${plural(count - shown.length, "more item")}`]
        : shown;
    };
    const inner = (each) => this.inner(each, level);
    const pair = ([key, each]) => `${inner(key)} => ${inner(each)}`;
    if (Array.isArray(value) || isTyped(value)) {
      const label = title() === "Array" ? "" : title(`(${value.length})`);
      return { label, list: true, size: value.length, items: () => this.elements(value, level) };
    }
    for (const [type, show] of [
      [Map, pair],
      [Set, inner],
    ]) {
      if (!holds(type, "has", value)) continue;
      const items = () => some(value.size, type.prototype[Symbol.iterator].call(value).map(show));
      return { label: title(`(${value.size})`), size: value.size, items };
    }
    if (typeof value === "function") return { base: functionLabel(value) };
    if (Error.isError(value) || value instanceof Error)
      return { base: this.indented(errorLabel(value)) };
    if (holds(Date, "getTime", value))
      return { base: Number.isNaN(value.getTime()) ? "Invalid Date" : value.toISOString() };
    if (value instanceof RegExp) return { base: String(value) };
    if (value instanceof WeakMap || value instanceof WeakSet)
      return { label: title(), size: 1, items: () => ["<items unknown>"] };
    if (value instanceof Promise) {
      const state = host.promiseState(value);
      const items = () => [
        state
          ? `${state === 2 ? "<rejected> " : ""}${inner(host.promiseResult(value))}`
          : "<pending>",
      ];
      return { label: title(), size: 1, items };
    }
    const box = BOXES.find((type) => holds(type, "valueOf", value));
    if (box)
      return {
        base: `[${box.name}: ${primitive(box.prototype.valueOf.call(value))}]`,
        indexed: box === String,
      };
    return { label: title() === "Object" ? "" : title() };
  }

  elements(array, level) {
    const items = [];
    let at = 0;
    let present;
    while (at < array.length && items.length < this.options.maxArrayLength) {
      if (Object.hasOwn(array, at)) {
        items.push(this.inner(array[at++], level));
        continue;
      }
      present ??= Object.keys(array).filter(isIndex).map(Number);
      const next = present.find((index) => index > at) ?? array.length;
      items.push(`<${plural(next - at, "empty item")}>`);
      at = next;
    }
    return at < array.length ? [...items, `... ${plural(array.length - at, "more item")}`] : items;
  }

  property(owner, key, level) {
    const { value, get, set, enumerable } = Object.getOwnPropertyDescriptor(owner, key);
    const plain = typeof key === "string" && enumerable;
    const name = !plain ? `[${String(key)}]` : /^[a-zA-Z_]\w*$/.test(key) ? key : quoted(key);
    const accessors = [get && "Getter", set && "Setter"].filter(Boolean).join("/");
    return `${name}: ${accessors ? `[${accessors}]` : this.inner(value, level)}`;
  }

  object(value, level) {
    const name = constructorName(value);
    const tag = value[Symbol.toStringTag];
    const tagged =
      typeof tag === "string" && tag && tag !== name && !Object.hasOwn(value, Symbol.toStringTag);
    const title = (size = "") =>
      name === null
        ? `[${tag ?? "Object"}${size}: null prototype]`
        : `${name}${size}${tagged ? ` [${tag}]` : ""}`;
    const { base, label, list, indexed, size, items } = this.describe(value, level, title);

    const huge = list && size > 10000; // listing its keys would cost more than showing it
    let keys = huge
      ? []
      : Reflect.ownKeys(value).filter((key) =>
          Object.prototype.propertyIsEnumerable.call(value, key),
        );
    if (list || indexed) keys = keys.filter((key) => !isIndex(key));
    if (base && value instanceof Error) {
      keys = keys.filter((key) => !["name", "message", "stack"].includes(key));
      keys.push(
        ...["cause", "errors"].filter((key) => Object.hasOwn(value, key) && !keys.includes(key)),
      );
    }
    const [open, close] = list ? "[]" : "{}";
    const heading = base ?? label;
    if (!keys.length && !size) return base ?? `${label && `${label} `}${open}${close}`;
    if (level > this.options.depth) return name === null ? title() : `[${title()}]`;

    this.ancestors.push(value);
    this.lastLevel = level;
    let entries = [...(items?.() ?? []), ...keys.map((key) => this.property(value, key, level))];
    this.ancestors.pop();
    const reference = this.circular.includes(value)
      ? `<ref *${this.circular.indexOf(value) + 1}> `
      : "";
    const start = `${reference}${heading && `${heading} `}${open}`;

    const { compact, breakLength } = this.options;
    const count = entries.length;
    if (list && compact && count > 6) entries = this.columns(entries, value);
    const width = entries.reduce(
      (sum, each) => sum + each.length + 2,
      this.margin + start.length + 10 - (base ? 1 : 0),
    );
    const shallow = this.lastLevel - level < compact;
    if (
      shallow &&
      count === entries.length &&
      width <= breakLength &&
      ![start, ...entries].some((each) => each.includes("\n"))
    ) {
      return `${start} ${entries.join(", ")} ${close}`;
    }
    const newline = this.indented("\n");
    return `${start}${newline}  ${entries.join(`,${newline}  `)}${newline}${close}`;
  }

  // Short items of similar length go into a grid that is roughly square on the screen.
  columns(entries, array) {
    const cells = array.length > this.options.maxArrayLength ? entries.slice(0, -1) : entries;
    const total = cells.reduce((sum, cell) => sum + cell.length + 2, 0);
    const longest = cells.reduce((most, cell) => Math.max(most, cell.length), 0);
    const widest = longest + 2;
    const room = this.options.breakLength - this.margin;
    if (widest * 3 >= room || (total / widest <= 5 && longest > 6)) return entries;
    const weight = Math.max(widest - 3 - Math.sqrt(widest - total / entries.length), 1);
    const square = Math.round(Math.sqrt(2.5 * weight * cells.length) / weight);
    const count = Math.min(square, Math.floor(room / widest), this.options.compact * 4, 15);
    if (count <= 1) return entries;
    const widths = new Array(count).fill(0);
    cells.forEach((cell, at) => (widths[at % count] = Math.max(widths[at % count], cell.length)));
    const numeric = entries.every((_, at) => ["number", "bigint"].includes(typeof array[at]));
    const rows = [];
    for (let at = 0; at < cells.length; at += count) {
      const row = cells.slice(at, at + count);
      const pad = (cell, column) => {
        if (column === row.length - 1) return numeric ? cell.padStart(widths[column]) : cell;
        return `${cell}, `[numeric ? "padStart" : "padEnd"](widths[column] + 2);
      };
      rows.push(row.map(pad).join(""));
    }
    return [...rows, ...entries.slice(cells.length)];
  }
}

function inspect(value, given, depth) {
  const options = { ...DEFAULTS, ...(isObject(given) ? given : depth !== undefined && { depth }) };
  for (const name of ["depth", "maxArrayLength", "maxStringLength"]) options[name] ??= Infinity;
  return new Inspection(options).show(value, 0);
}
inspect.custom = CUSTOM;

function asString(value) {
  if (!isObject(value)) return typeof value === "string" ? value : primitive(value);
  const own =
    typeof value === "function" || !/\[native code\]/.test(value.toString ?? "[native code]");
  return own ? String(value) : inspect(value, { depth: 0 });
}

const asNumber = (convert) => (value) =>
  primitive(typeof value === "bigint" ? value : typeof value === "symbol" ? NaN : convert(value));
const SPECIFIERS = {
  s: asString,
  d: asNumber(Number),
  i: asNumber(parseInt),
  f: asNumber(parseFloat),
  j: (value) => JSON.stringify(value),
  o: (value) => inspect(value, { depth: 4 }),
  O: (value) => inspect(value),
  c: () => "",
};

function format(...values) {
  if (typeof values[0] === "string" && values.length > 1) {
    const fill = (whole, letter) =>
      letter === "%" ? "%" : values.length ? SPECIFIERS[letter](values.shift()) : whole;
    values.unshift(values.shift().replace(/%([%sdifjoOc])/g, fill));
  }
  return values.map((each) => (typeof each === "string" ? each : inspect(each))).join(" ");
}

return { inspect, format };
