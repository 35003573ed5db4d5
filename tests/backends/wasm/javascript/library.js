const [assert, fs, path, util] = ["assert", "fs", "node:path", "util"].map((name) => require(name));
const log = console.log;
sloppy = 1;
log(process.argv.slice(2), process.env.MODE, require.main === module, path.basename(__filename));
log(require("./helper").n, require("./lib"), require("kit"), fs.readFileSync(0, "utf8").length);

for (const name of ["", "/", "a", "/a/b.tar.gz", "a/../../b/", "./.x", "a//b/.", "/.."]) {
  log(["normalize", "dirname", "basename", "extname"].map((each) => path[each](name)), path.join(name, "c"));
}
log(path.relative("/a/b", "/a/c/d"), path.resolve("/a", "b", "../c/"), path.parse("/a/b.txt"));

const failure = (work) => { try { work(); return "none"; } catch (error) { return error.code; } };
fs.mkdirSync("out/deep", { recursive: true });
fs.writeFileSync("out/deep/a.txt", "é");
fs.appendFileSync("out/deep/a.txt", Buffer.from("21", "hex"));
fs.copyFileSync("out/deep/a.txt", "out/b");
fs.renameSync("out/b", "out/c");
log(fs.readFileSync("out/c"), fs.statSync("out/c").size, fs.readdirSync("out"), fs.existsSync("out/b"));
log(fs.readdirSync("out", { withFileTypes: true }).map((entry) => entry.isDirectory()));
log([() => fs.readFileSync("out"), () => fs.mkdirSync("out"), () => fs.rmdirSync("out")].map(failure));
log(failure(() => fs.writeFileSync("out/c", "", { flag: "wx" })));
fs.rmSync("out", { recursive: true });
try { fs.readFileSync("out/c"); } catch (error) { log(error.message); }

const bytes = Buffer.from("a€😀?>");
for (const encoding of ["hex", "base64", "base64url", "latin1"]) {
  log(bytes.toString(encoding), Buffer.from(bytes.toString(encoding), encoding).equals(bytes));
}
const lines = Buffer.from("ab\n€\nab");
for (const args of [["\n"], ["ab", 1], ["ab", -2], ["€"], ["x"], [""], [10], [266], [Buffer.from("b")], ["0a", "hex"], ["0a", 3, "hex"]]) {
  log(lines.indexOf(...args), lines.lastIndexOf(...args), lines.includes(...args));
}
log(Buffer.alloc(5, "ab"), Buffer.alloc(3, "ff01", "hex"), Buffer.alloc(4).fill("€", 1, 3), Buffer.alloc(2, 7).fill(""));
const decoder = new TextDecoder();
log([...bytes].map((byte) => decoder.decode(Uint8Array.of(byte), { stream: true })), JSON.stringify(bytes));
log(new TextEncoder().encode("é"), structuredClone({ map: new Map([[1, [new Date(0)]]]) }));
process.stdout.write(bytes.subarray(1, 4)), process.stdout.write("\n");

const samples = [1, "1", NaN, [1], ["1"], { a: [1] }, { a: [2] }, new Set([[1]]), new Set([[2]]), new Map([[1, 2]]), new Date(0), new Date(1), /a/, null, {}, []];
for (const check of [assert.deepEqual, assert.deepStrictEqual]) {
  for (const a of samples) log(samples.map((b) => failure(() => check(a, structuredClone(b)))[0]).join(""));
}
const boom = () => { throw new TypeError("boom"); };
log([TypeError, RangeError, /boo/, /bar/, { message: "boom" }, { name: "x" }].map((each) => failure(() => assert.throws(boom, each))));
log(failure(() => assert.throws(() => {})), failure(() => assert(0)), failure(() => assert.strict.equal(1, "1")));

class Bell extends require("events") {}
const bell = new Bell().once("ring", log);
log(bell.emit("ring", "once"), bell.emit("ring", "twice"));
util.promisify(fs.readFile)("helper.js", "utf8").then(async (text) => {
  log(text === (await fs.promises.readFile("helper.js", "utf-8")), (await import("./shapes.mjs")).area(3));
});
