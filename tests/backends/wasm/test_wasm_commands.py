"""WASI commands: a real C program, and modules written to get past the limits."""

import os
import shutil
import subprocess
import threading

import pytest
from support_needs import unavailable

import hutch

wasmtime = pytest.importorskip("wasmtime")
pytestmark = pytest.mark.usefixtures("wasm")

MEBIBYTE = 2**20
TOOL = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char block[1 << 20];
static void copy(FILE *in, FILE *out) {
    for (size_t n; in && out && (n = fread(block, 1, sizeof block, in));) fwrite(block, 1, n, out);
}

int main(int count, char **args) {
    #define IS(word) !strcmp(args[1], word)
    if (IS("cat")) copy(stdin, stdout);
    if (IS("first")) putchar(getchar());
    if (IS("echo")) printf("%s|%s|%s", args[0], args[2], getenv("WORD"));
    if (IS("exit")) return fputs("bye", stderr), atoi(args[2]);
    if (IS("abort")) abort();
    if (IS("sleep")) puts("so far"), fflush(stdout), sleep(99);
    if (IS("spin")) for (volatile int n = 0;; n++);
    if (IS("yes")) for (;;) puts("y");
    if (IS("link")) return symlink(args[2], args[3]) != 0;
    if (IS("copy")) {
        FILE *in = fopen(args[2], "r"), *out = in ? fopen(args[3], "w") : 0;
        copy(in, out);
        return !out;
    }
    if (IS("hold")) for (int n = atoi(args[2]); n--;) {
        char *volatile held = malloc(1 << 20);
        if (!held) return 1;
        memset(held, 1, 1 << 20);
    }
    if (IS("hide")) {  // 256 MiB in files that have no names, with every descriptor taken
        for (int n = 0; n < 2000; n++) {
            int fd = open("hidden", O_CREAT | O_WRONLY);
            unlink("hidden");
            if (n < 256) write(fd, block, sizeof block);
        }
        sleep(20);
    }
}
"""


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    path = tmp_path_factory.mktemp("wasi") / "tool.wasm"
    command = ["clang", "--target=wasm32-wasi", "-O1", "-o", path, "-x", "c", "-"]
    if not shutil.which("clang") or subprocess.run(command, input=TOOL.encode()).returncode:
        unavailable("wasm", "needs clang, lld and wasi-libc")
    return path


def run_text(body, **options):
    module = wasmtime.wat2wasm(f"(module {body})")
    return hutch.run_file("made.wasm", content=module, **options)


def test_a_wasm_file_picks_its_backend_and_gets_arguments_and_variables(tool):
    result = hutch.run_file(tool, args=["echo", "a é"], env={"WORD": "$(id)"})
    assert (result.stdout, result.backend) == ("tool.wasm|a é|$(id)", "wasm")
    assert {"memory", "disk", "timeout", "network", "filesystem"} <= result.enforced


@pytest.mark.parametrize("code", [1, 125, 126, 137, 255])
def test_every_exit_code_is_the_programs_own(tool, code):
    result = hutch.run_file(tool, args=["exit", str(code)])
    assert (result.status, result.exit_code, result.stderr) == ("error", code, "bye")


def test_a_trap_is_a_result(tool):
    result = hutch.run_file(tool, args=["abort"])
    assert (result.status, result.exit_code) == ("error", 134)
    assert "unreachable" in result.stderr
    deep = run_text('(func $f (export "_start") (call $f) (call $f))')
    assert (deep.exit_code, "call stack exhausted" in deep.stderr) == (134, True)


def test_large_input_comes_back_whole(tool):
    data = os.urandom(8 * MEBIBYTE)
    assert hutch.run_file(tool, args=["cat"], stdin=data, max_output="9m").stdout_bytes == data


def test_unread_input_does_not_reach_the_next_guest(tool):
    assert hutch.run_file(tool, args=["first"], stdin="secret" * 20_000).stdout == "s"
    assert hutch.run_file(tool, args=["cat"]).stdout == ""
    assert hutch.run_file(tool, args=["cat"], stdin="own").stdout == "own"


def test_files_go_in_and_are_collected(tool):
    for name in ("out.txt", "/workspace/out.txt"):
        result = hutch.run_file(tool, args=["copy", "a/in", name], files={"a/in": "x"}, collect="*")
        assert result.files == {"out.txt": b"x"}


def test_a_sandbox_runs_modules_from_any_of_its_folders(tool):
    with hutch.Sandbox(backend="wasm", files={"sub/in": "x"}) as box:
        box.run(tool.read_bytes(), "wasm", args=["copy", "in", "out"], cwd="sub").check()
        assert box.files.read_text("sub/out") == "x"
        assert box.run(tool.read_bytes(), "wasm", args=["cat"], cwd="missing").exit_code == 126


def test_no_link_leads_out(tool, tmp_path):
    (tmp_path / "secret").write_text("secret")
    outside = "../" * 20 + str(tmp_path)
    with hutch.Sandbox(backend="wasm") as box:

        def run(*args, **options):
            return box.run(tool.read_bytes(), "wasm", args=args, **options)

        run("link", outside, "out").check()
        assert not run("copy", "out/secret", "copy").ok
        assert not run("copy", f"{outside}/secret", "copy").ok
        assert not run("copy", "secret", "copy", cwd="out").ok
        assert run("cat", collect=["out/*", "**/*"]).files == {}
        for files in (box.files, box.files.under("/").under("workspace")):
            with pytest.raises(hutch.PathError):
                files.read_text("out/secret")
            with pytest.raises(hutch.PathError):
                files.write("out/new", "")
        root = box.files.under("/")
        root.remove("/tmp")
        root.move("/workspace/out", "/tmp")
        assert not run("copy", "/tmp/secret", "copy").ok
    assert os.listdir(tmp_path) == ["secret"]


@pytest.mark.parametrize("word", ["sleep", "spin", "cat"])
def test_a_timeout_ends_a_guest_whatever_it_does(tool, word):
    held, release = os.pipe()
    with open(held, "rb", buffering=0) as silent, open(release, "wb"):
        result = hutch.run_file(tool, args=[word], stdin=silent, timeout=0.3)
    assert (result.status, result.exit_code) == ("timeout", 137)
    assert hutch.run_file(tool, args=["cat"], stdin="next").stdout == "next"


def test_waiting_takes_no_cpu_time(tool):
    files = {str(n): "" for n in range(300)}  # for the watchdog to count
    result = hutch.run_file(tool, args=["sleep"], files=files, cpu_time=0.03, timeout=1)
    assert result.status == "timeout"


def test_a_start_function_is_under_the_limits_too():
    body = '(func $f (loop (br 0))) (start $f) (func (export "_start"))'
    assert run_text(body, timeout=0.2).status == "timeout"


def test_cpu_time_and_cancel_and_output_end_a_guest(tool):
    assert hutch.run_file(tool, args=["spin"], cpu_time=0.1).status == "cpu_limit"
    flood = hutch.run_file(tool, args=["yes"], max_output="64k", on_output_limit="kill")
    assert flood.status == "output_limit"
    cancel = threading.Event()

    def hear(text):
        if text.endswith("\n"):  # `puts` writes the newline by itself
            cancel.set()

    result = hutch.run_file(tool, args=["sleep"], cancel=cancel, on_stdout=hear)
    assert (result.status, result.stdout) == ("cancelled", "so far\n")


def test_cancel_does_not_wait_for_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path))
    (cancel := threading.Event()).set()
    slow = "(func (param i32) (result i32) (i32.clz (local.get 0)))" * 30_000
    assert run_text(f'(func (export "_start")) {slow}', cancel=cancel).status == "cancelled"
    assert not list(tmp_path.rglob("*.cwasm"))


def test_memory_is_exact_and_its_end_is_known(tool):
    fits = hutch.run_file(tool, args=["hold", "26"], memory="32m")
    assert fits.ok and 26 * MEBIBYTE < fits.usage.peak_memory <= 32 * MEBIBYTE
    hog = hutch.run_file(tool, args=["hold", "33"], memory="32m")
    assert (hog.status, hog.usage.peak_memory <= 32 * MEBIBYTE) == ("memory_limit", True)


def test_all_memories_count_together():
    declared = "(memory 320)" * 4 + '(func (export "_start"))'  # 20 MiB each
    assert run_text(declared, memory="81m").ok
    assert run_text(declared, memory="79m").status == "memory_limit"
    grow = "(if (i32.lt_s (memory.grow {} (i32.const 320)) (i32.const 0)) (then unreachable))"
    grown = "(memory 0)" * 4 + f'(func (export "_start") {"".join(map(grow.format, range(4)))})'
    assert run_text(grown, memory="81m").ok
    assert run_text(grown, memory="79m").status == "memory_limit"


@pytest.mark.parametrize("address", ["65536", "65533", "-1", "0x7fffffff"])
@pytest.mark.parametrize("kind", ["i32", "i64"])
def test_an_access_beyond_a_memory_traps(kind, address):
    body = '(memory {0} 1) (func (export "_start") (i32.store ({0}.const {1}) (i32.const 1)))'
    assert run_text(body.format(kind, 65532)).ok
    assert "out of bounds" in run_text(body.format(kind, address)).stderr


def test_tables_cannot_stand_in_for_memory():
    start = '(func (export "_start") {})'
    assert run_text("(table 1000 funcref)" * 2 + start.format("")).ok
    assert not run_text("(table 30000000 funcref)" + start.format(""), memory="32m").ok
    assert not run_text("(table 100000 funcref)" * 90 + start.format(""), memory="32m").ok
    grow = "(if (i32.lt_s (table.grow (ref.null func) (i32.const 30000000)) (i32.const 0))"
    grow += "(then unreachable))"
    assert not run_text("(table 0 funcref)" + start.format(grow), memory="32m").ok


def test_collected_objects_count_as_memory():
    body = """(type $bytes (array (mut i8)))
        (func (export "_start") (drop (array.new $bytes (i32.const 1) (i32.const 200000000))))"""
    assert run_text(body, memory="32m").status == "memory_limit"


def test_files_without_names_count_toward_the_disk(tool):
    assert hutch.run_file(tool, args=["hide"], disk="8m").status == "disk_limit"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('(import "env" "f" (func)) (func (export "_start"))', r"not provided: 'env\.f'"),
        ('(import "wasi_snapshot_preview1" "nope" (func)) (func (export "_start"))', "nope"),
        ('(func (export "main"))', r"'_start'; it exports 'main'.*hutch\.Plugin"),
        ('(func (export "_start") (result i32))', "not a valid WebAssembly module.*type mismatch"),
        ('(func (export "_start") (param i32))', "takes arguments"),
    ],
)
def test_a_module_that_cannot_start_is_refused(body, message):
    with pytest.raises(hutch.PolicyError, match=message):
        run_text(body)


@pytest.mark.parametrize("content", [b"print(1)", b"\0asm\x01\0\0\0\xff\xff"])
def test_what_is_not_a_module_is_refused(content):
    with pytest.raises(hutch.PolicyError, match="WebAssembly module"):
        hutch.run_file("tool.wasm", content=content)


def test_other_backends_refuse_a_module(tool):
    with pytest.raises(hutch.PolicyError, match="Use backend='wasm'"):
        hutch.run_file(tool, backend="host")
