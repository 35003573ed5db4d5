"""`hutch.Plugin`, with a plugin built from the Rust kit, and small ones for what it cannot do."""

import asyncio
import hashlib
import os
import threading
from pathlib import Path

import pytest
from support_modules import rust_plugin, serving, tarball

import hutch

wasmtime = pytest.importorskip("wasmtime")
pytest.importorskip("extism")
# The first test may have to install Rust.
pytestmark = [pytest.mark.usefixtures("wasm"), pytest.mark.timeout(600)]

POLL = '(import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))'  # noqa: E501
SLEEPER = f"""{POLL} (memory (export "memory") 1)
    (func (export "f") (i64.store (i32.const 24) (i64.const 60000000000))
        (drop (call $poll (i32.const 0) (i32.const 64) (i32.const 1) (i32.const 128))))"""
TALKER = r"""
    (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
    (memory (export "memory") 1) (data (i32.const 0) "\08\00\00\00\04\00\00\00hi\n!")
    (func (export "f")
        (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 16))))
"""
FILL = "(memory.fill (i32.const 0) (i32.const 1) (i32.const 0x20000000))"


def written(body, **options):
    return hutch.Plugin(wasmtime.wat2wasm(f"(module {body})"), **options)


@pytest.fixture(scope="module")
def path():
    return rust_plugin()


@pytest.fixture(scope="module")
def plugin(path):
    return hutch.Plugin(path, config={"mode": "é"}, memory="32m")


def test_a_call_gives_a_result(plugin):
    result = plugin.call("count_vowels", "Hello, World")
    assert (result.status, result.stdout, result.stderr) == ("ok", '{"count": 3}', "")
    assert result.backend == "wasm"
    assert {"timeout", "memory", "network", "filesystem"} <= result.enforced
    assert {"count_vowels", "echo"} <= set(plugin.functions)


def test_input_and_output_are_exact(plugin):
    data = os.urandom(900_000)
    assert plugin.call("echo", data).stdout_bytes == data
    assert plugin.call("echo", iter([b"a", b"\0b"])).stdout == "a\0b"
    assert plugin.call("echo").check().stdout == ""
    assert [plugin.call("setting", key).stdout for key in ("mode", "x")] == ["é", "unset"]


def test_nothing_is_kept_between_calls_or_shared_between_plugins(plugin, path):
    assert [plugin.call("calls").stdout for _ in range(3)] == ["1 1"] * 3
    assert hutch.Plugin(path, memory="32m").call("setting", "mode").stdout == "unset"


def test_the_plugins_failure_is_a_result(plugin):
    result = plugin.call("refuse", "not today")
    assert (result.status, result.exit_code, result.stderr) == ("error", 7, "not today\n")
    crash = plugin.call("crash")
    assert (crash.status, crash.exit_code) == ("error", 134)
    for code, expected in [(3, 3), (256, 1), (-1, 255)]:
        result = written(f'(func (export "f") (result i32) (i32.const {code}))').call("f")
        assert (result.status, result.exit_code) == ("error", expected)


def test_its_log_and_what_it_prints_go_to_stderr(plugin):
    logged = plugin.call("chat", "mind the gap")
    assert (logged.stdout, "mind the gap" in logged.stderr) == ("done", True)
    assert plugin.call("echo", "x").stderr == ""
    printed = written(TALKER, wasi=True).call("f")
    assert (printed.status, printed.stdout, printed.stderr) == ("ok", "", "hi\n!")


def test_time_is_limited(plugin):
    assert plugin.call("spin", timeout=0.3).status == "timeout"
    assert plugin.call("spin", cpu_time=0.1).status == "cpu_limit"
    assert written(SLEEPER, wasi=True, timeout=0.3).call("f").status == "timeout"
    at_start = written('(func $spin (loop (br 0))) (start $spin) (func (export "f"))', timeout=0.3)
    assert at_start.call("f").status == "timeout"


def test_one_calls_timeout_does_not_abort_another(plugin):
    async def both():
        return await asyncio.gather(*(plugin.acall("spin", timeout=each) for each in (0.1, 1)))

    short, long = asyncio.run(both())
    assert (short.status, long.status) == ("timeout", "timeout")
    assert long.duration >= 1


def test_a_call_can_be_cancelled(plugin):
    threading.Timer(0.1, (cancel := threading.Event()).set).start()
    assert plugin.call("spin", cancel=cancel).status == "cancelled"


def test_memory_is_limited(plugin):
    assert plugin.call("hold", "20").stdout == "20"
    assert plugin.call("hold", "40").status == "memory_limit"
    assert plugin.call("echo", bytes(33 * 2**20)).status == "memory_limit"
    assert plugin.call("hold", "40", memory="64m").stdout == "40"


@pytest.mark.parametrize(
    "hog",
    [
        f'(memory 8192) (func (export "f") {FILL})',
        f'(memory 1) (func $hog (drop (memory.grow (i32.const 8191))) {FILL}) (start $hog) (func (export "f"))',  # noqa: E501
        '(table 1 funcref) (func $f (export "f") (drop (table.grow (ref.func $f) (i32.const 60000000))))',  # noqa: E501
    ],
    ids=["initial", "start", "table"],
)
def test_memory_that_extism_does_not_count_is_limited_too(hog):
    assert written(hog, memory="16m").call("f").status == "memory_limit"


def test_a_plugin_cannot_claim_to_be_out_of_memory(plugin):
    result = plugin.call("refuse", "oom")
    assert (result.status, result.stderr) == ("error", "oom\n")


def test_output_is_limited(plugin):
    result = plugin.call("echo", "x" * 5000, max_output=100)
    assert result.truncated and len(result.stdout) <= 100


def test_it_has_no_network(plugin):
    with serving() as site:
        site.pages["/"] = b"secret"
        result = plugin.call("fetch", site.url)
    assert (result.status, result.stdout, site.requests) == ("error", "", [])


def test_what_cannot_be_enforced_or_given_is_refused(plugin, tmp_path):
    for name, value in {
        "network": True,
        "read": [tmp_path],
        "cpus": 0.5,
        "env": {"A": "b"},
    }.items():
        with pytest.raises(hutch.PolicyError, match=f"{name}="):
            plugin.call("echo", **{name: value})


def test_mistakes_are_named(plugin, path):
    for attempt, message in [
        (lambda: plugin.call("count"), "does not export the function 'count'.*'count_vowels'"),
        (lambda: plugin.call("echo", {"a": 1}), "input"),
        (lambda: plugin.call("echo", timout=1), "did you mean 'timeout'"),
        (lambda: hutch.Plugin(path, wassi=True), "did you mean 'wasi'"),
        (lambda: hutch.Plugin(path, config={"n": 1}), "text to text"),
        (lambda: hutch.Plugin(path, cache_size=-1), "cache_size"),
        (lambda: hutch.Plugin(path, max_size="1k"), "larger than 1k"),
        (lambda: hutch.Plugin(path.read_bytes()[:999]), "cut short"),
        (lambda: written(SLEEPER), "poll_oneoff.*wasi=True"),
        (lambda: written('(import "extism:host/user" "hi" (func))'), "host functions"),
        (lambda: written('(func (export "f") (result i32))').call("f"), "not a valid"),
    ]:
        with pytest.raises(hutch.PolicyError, match=message):
            attempt()
    assert "no Extism function" in written('(func (export "f") (param i32))').call("f").stderr


def test_it_loads_from_a_url_and_from_a_registry(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    content = path.read_bytes()
    with serving() as site:
        site.pages["/p.wasm"] = content
        site.publish("specimen", {"1.0.0": tarball({"p.wasm": content})})
        plugins = [
            hutch.Plugin(f"{site.url}/p.wasm", sha256=hashlib.sha256(content).hexdigest()),
            hutch.Plugin("npm:specimen/p.wasm", registry=site.url),
        ]
    assert [each.call("echo", "hi", memory="32m").stdout for each in plugins] == ["hi", "hi"]


def test_machine_code_is_kept_in_hutchs_private_folder(plugin):
    plugin.call("echo").check()
    folder = Path(os.environ["HUTCH_HOME"], "wasm/v1/extism")
    assert folder.stat().st_mode & 0o077 == 0
    assert max(each.stat().st_size for each in folder.rglob("*")) > 20_000
