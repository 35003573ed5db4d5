const log = console.log;
log();
log("a", 1, -0, 1e21, NaN, 5n, true, null, undefined, Symbol("s"), "100%");
log("%s is %d%% %i %f %j %O%c", "x", "4", 4.5, "1.5", { a: 1 }, [1], "css", "more", ["q"]);
log("%s %s %s %s", [1, [2]], { toString: () => "own" }, 5n);
log([], {}, [[]], [1, "a", null], { a: 1, "b-c": "it's", 3: 'q"\'', e: "\n\t\\\x01\ud800" });
log({ a: { b: { c: { d: 1 } } }, e: [[[[1]]]], f: [[[new Map([[1, 2]])]]] });
log([1, , , 4], new Array(5), Object.assign([1], { extra: true }));
log(new Map([["a", { b: 1 }], [{}, [2]]]), new Set([1, "2"]), new Map(), new WeakMap());
log(new Date(0), new Date(NaN), /a/gi, [new Number(1), new String("ab"), new Boolean(true)]);
log(function named() {}, () => {}, async function later() {}, class A {}, class B extends Map {});
log(Object.assign(function f() {}, { a: 1 }), [function* g() {}], Math.max);
class Point { x = 1; y = 2; }
log(new Point(), [new Point()], Object.create(null), Object.assign(Object.create(null), { a: 1 }));
log({ get a() { return 1; }, set b(_) {}, get c() { return 1; }, set c(_) {} });
log(new Uint8Array([1, 2]), new Float64Array(2), Buffer.from("héllo"), Buffer.alloc(60));
log(Promise.resolve({ a: 1 }), new Promise(() => {}), (function* () {})());
const ring = { name: "ring" };
ring.self = ring;
ring.list = [ring];
log(ring);
log({ text: "a line of text that is long enough\n".repeat(3) });
log({ [Symbol.for("nodejs.util.inspect.custom")]: () => "custom" });
log(require("util").inspect({ a: { b: { c: { d: [1] } } } }, { depth: null }));
console.group("group");
log({ long: "x".repeat(70), other: 1 });
console.groupEnd();
console.count(), console.count();

let seed = 7;
const below = (n) => (seed = (seed * 48271) % 2147483647) % n;
const word = () => "abcdefghijklmnopqrstuvwxyz".slice(0, 1 + below(below(20) + 1));
const several = (most, make) => Array.from({ length: below(most) }, make);
function value(depth) {
  const inner = () => value(depth + 1);
  switch (below(depth > 2 ? 3 : 10)) {
    case 0: return below(10 ** below(7));
    case 1: return word();
    case 2: return [null, true, 1.5, undefined][below(4)];
    case 3: return several(130, () => below(10 ** below(5)));
    case 4: return several(30, word);
    case 5: return several(9, inner);
    case 6: return new Map(several(4, () => [word(), inner()]));
    case 7: return Object.assign(new Point(), { z: inner() });
    default: return Object.fromEntries(several(6, () => [word(), inner()]));
  }
}
for (let round = 0; round < 150; round++) log(value(0));
