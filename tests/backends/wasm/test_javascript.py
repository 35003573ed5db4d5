"""JavaScript on the wasm backend. Where Node is installed, it says what the right output is."""

import os
import subprocess
from pathlib import Path

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("wasm")

PROGRAMS = sorted(Path(__file__).with_name("javascript").glob("*js"))
STDIN = "3 4\r\nsecond é line\n\n" + "€" * 40_000 + "\nlast"
FILES = {
    "helper.js": "exports.n = 3;\nexports.fail = () => { throw new Error('deep'); };",
    "lib/index.js": "module.exports = require('../helper').n + require('./data.json').n;",
    "lib/data.json": '\ufeff{"n": 4}',
    "shapes.mjs": "export const area = (r) => r * r; export default 'shapes';",
    "node_modules/kit/package.json": '{"exports": {"import": "./a.mjs", "require": "./b.js"}}',
    "node_modules/kit/a.mjs": "export default 'imported';",
    "node_modules/kit/b.js": "module.exports = 'required';",
}


def run(code, **options):
    return hutch.run(code, "node", backend="wasm", **options)


@pytest.mark.needs("node")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.name)
def test_a_program_prints_what_it_prints_on_node(program, tmp_path):
    for name, content in {**FILES, program.name: program.read_text()}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    command, env = ["node", program.name, "-a", "b c"], {"MODE": "é"}
    theirs = subprocess.run(
        command, input=STDIN.encode(), capture_output=True, cwd=tmp_path, env=os.environ | env
    )
    assert theirs.stdout and not theirs.stderr
    ours = hutch.run_file(
        program, backend="wasm", files=FILES, stdin=STDIN, args=command[2:], env=env
    )
    assert ours.stderr == ""
    assert ours.stdout.splitlines() == theirs.stdout.decode().splitlines()
    assert ours.exit_code == theirs.returncode


@pytest.mark.parametrize(
    ("code", "exit_code", "complaint"),
    [
        ("process.exit(3); console.log('no')", 3, ""),
        ("try { process.exit(259) } finally { console.log('no') }", 3, ""),
        ("process.exitCode = 4", 4, ""),
        ("process.on('exit', () => { process.exitCode = 5 })", 5, ""),
        ("setInterval(() => console.log('no'), 5000).unref()", 0, ""),
        ("throw 'text'", 1, "Uncaught 'text'"),
        ("setTimeout(() => null.x)", 1, "TypeError"),
        ("queueMicrotask(() => null.x)", 1, "TypeError"),
        ("(async () => { await 1; throw new RangeError('late') })()", 1, "RangeError: late"),
        ("Promise.reject(new Error('lost')).then(() => {})", 1, "Error: lost"),
        ("await 1; throw new Error('top')", 1, "Error: top"),
        ("await new Promise(() => {})", 13, ""),
        ("\nlet x = ;", 1, "main.js:2"),
        ("require('child_process')", 1, "Cannot find module 'child_process'; the wasm backend has"),
        ("import net from 'node:net'", 1, "Cannot find module 'node:net'"),
        ("require('assert').deepStrictEqual([1], ['1'])", 1, "AssertionError"),
        ("const f = () => f() + 1; f()", 1, "Maximum call stack size exceeded"),
        ("JSON.parse('['.repeat(1e6))", 1, "Maximum call stack size exceeded"),
    ],
)
def test_how_a_program_ends(code, exit_code, complaint):
    result = run(code)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert result.status == ("error" if exit_code else "ok")
    assert complaint in result.stderr if complaint else result.stderr == ""


def test_a_trace_names_each_file_and_line_and_nothing_of_hutchs():
    code = "\ufeff#!/bin/node\r\nfunction f() {\r\n  require('./helper').fail();\r\n}\r\nf();"
    lines = run(code, files=FILES).stderr.splitlines()
    assert lines[0] == "Error: deep"
    places = [line.rpartition("/")[2].rpartition(":")[0] for line in lines[1:]]
    assert places == ["helper.js:2", "main.js:3", "main.js:5"]


def test_a_table_is_drawn_as_newer_nodes_draw_it():
    assert run("console.table([{ a: 'x' }, 5])").stdout.splitlines() == [
        "┌─────────┬─────┬────────┐",
        "│ (index) │ a   │ Values │",
        "├─────────┼─────┼────────┤",
        "│ 0       │ 'x' │        │",
        "│ 1       │     │ 5      │",
        "└─────────┴─────┴────────┘",
    ]


def test_recursion_goes_thousands_deep():
    assert run("const f = (n) => n && 1 + f(n - 1); console.log(f(4000))").stdout == "4000\n"


@pytest.mark.parametrize(
    "hog",
    [
        "const all = []; for (let i = 0; i < 1000; i++) all.push(new Uint8Array(1 << 20).fill(1));",
        "const all = []; for (let i = 0; i < 1000; i++) all.push('x'.repeat(1 << 20) + i);",
        "let list; for (let i = 0; i < 1e7; i++) list = { list };",
    ],
)
def test_an_allocation_loop_stops_at_the_memory_limit(hog):
    result = run(f"console.log('before'); {hog}", memory="16m")
    assert (result.status, result.stdout) == ("memory_limit", "before\n")
    assert result.usage.peak_memory <= 16 * 2**20


@pytest.mark.parametrize(
    "code",
    [
        "const text = 'a'.repeat(1 << 22); for (;;) text.indexOf('a'.repeat(9999) + 'b');",
        "setTimeout(() => {}, 60000)",
        "(async () => { for (;;) await 1 })()",
    ],
)
def test_time_is_kept_from_outside(code):
    result = run(f"console.log('before'); {code}", timeout=2)
    assert (result.status, result.stdout) == ("timeout", "before\n")
    assert result.duration < 20


def test_nothing_is_kept_between_runs():
    code = "console.log(globalThis.kept, Math.random()); globalThis.kept = 1"
    first, second = (run(code).stdout.split() for _ in range(2))
    assert first[0] == second[0] == "undefined"
    assert first[1] != second[1]


def test_code_in_a_sandbox_can_load_the_workspaces_own_main_file():
    with hutch.Sandbox(backend="wasm", files={"main.js": "exports.n = 7"}) as box:
        assert box.run("console.log(require('./main').n)", "node").stdout == "7\n"
        assert box.run("import { n } from './main.js'; console.log(n)", "node").stdout == "7\n"


def test_files_are_collected_and_held_to_the_disk_limit():
    code = "require('fs').writeFileSync('out.bin', Buffer.from([0, 255]))"
    assert run(code, collect="*.bin").files == {"out.bin": b"\0\xff"}
    hog = "for (let i = 0; i < 500; i++) require('fs').writeFileSync(`f${i}`, 'x'.repeat(1 << 20))"
    assert run(hog, disk="2m").status == "disk_limit"


def test_no_path_or_link_leads_to_the_host(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hush")
    climb = "../" * 30 + str(secret)
    code = """
const fs = require("fs");
const attempt = (work) => { try { work(); console.log("done") } catch (e) { console.log(e.code) } };
for (const name of process.argv.slice(2)) {
  attempt(() => fs.readFileSync(name));
  attempt(() => fs.writeFileSync(name, "x"));
}
attempt(() => fs.renameSync("/tmp", "moved"));
attempt(() => fs.rmSync("/tmp", { recursive: true }));
"""
    (links := tmp_path / "links").mkdir()
    (links / "up").symlink_to(climb)
    (links / "direct").symlink_to(secret)
    with hutch.Sandbox(backend="wasm", files={"links": links}) as box:
        assert box.files.list("links")[0].type == "symlink"
        result = box.run(code, "node", args=[secret, climb, "links/up", "links/direct"])
    assert len(result.stdout.split()) == 10
    assert all(word.startswith("E") for word in result.stdout.split())
    assert secret.read_text() == "hush"


def test_host_functions_return_promises():
    def missing():
        raise LookupError("nothing there")

    code = """
import { add, missing, HostError } from "host";
const sums = await Promise.all(Array.from({ length: 100 }, (_, n) => add(n, 1)));
console.log(sums.reduce((a, b) => a + b), (await host.add("é".repeat(1e5), "!")).length);
await missing().catch((e) => console.log(e instanceof HostError, e.name, e.message));
"""
    result = run(code, functions={"add": lambda a, b: a + b, "missing": missing})
    assert (result.stderr, result.stdout) == ("", "5050 100001\ntrue LookupError nothing there\n")
