import hashlib
import os
import random
import shutil
import stat
from functools import partial

import pytest

import hutch
from hutch._wasm_modules import disk_cache
from hutch._wasm_modules.module_parser import parse_interface

wasmtime = pytest.importorskip("wasmtime")
compiled = pytest.importorskip("hutch._backends.wasm.compiled")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def load(name):
    """Whether a module that exports `name` had to be compiled."""
    content, asked = bytes(wasmtime.wat2wasm(f'(module (func (export "{name}")))')), []
    digest = hashlib.sha256(content).hexdigest()
    module = compiled.compiled_module(digest, lambda: asked.append(True) or content, "it")
    assert module.exports[0].name == name
    return bool(asked)


def test_the_least_recently_used_value_makes_room():
    recent, made = compiled.LruCache(), []
    for key in "abacab":
        recent.get(key, partial(made.append, key), 2)
    for _ in range(2):
        recent.get("d", partial(made.append, "d"), 0)
    assert "".join(made) == "abcbdd"


@pytest.mark.parametrize(("size", "kept"), [(0, []), (1, ["b"]), (2, ["a", "b"])])
def test_a_worker_keeps_cache_size_modules_in_memory(home, size, kept):
    def run(name):
        module = wasmtime.wat2wasm(f'(module (func (export "_start") (export "{name}")))')
        hutch.run(module, "wasm", backend=hutch.Wasm(cache_size=size)).check()

    run("a"), run("b")
    folder = home / "wasm/v1/compiled"
    for name in "ba":
        shutil.rmtree(folder, ignore_errors=True)
        run(name)
        assert folder.exists() == (name not in kept)


def test_the_disk_serves_only_an_engine_of_the_same_settings(home, monkeypatch):
    assert [load("a"), load("a")] == [True, False]
    config = wasmtime.Config()
    config.epoch_interruption = True
    other = wasmtime.Engine(config)
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "engine", lambda: other)
        assert load("a")
    assert not load("a")
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.rglob("*.cwasm")} == {0o600}


def test_a_damaged_file_is_compiled_again(home):
    load("a")
    (path,) = home.rglob("*.cwasm")
    path.unlink()
    path.write_bytes(b"junk")
    assert [load("a"), load("a")] == [True, False]


@pytest.mark.parametrize(
    ("folder", "fix"), [("", "chmod go-w"), ("wasm", "chmod go-w"), ("wasm/v1/compiled", "remove")]
)
def test_a_folder_that_others_can_write_is_refused(home, folder, fix):
    load("a")
    (home / folder).chmod(0o777)
    with pytest.raises(hutch.BackendUnavailableError, match=fix):
        load("a")


def test_hutchs_own_folders_are_private_whatever_the_umask(home):
    usual = os.umask(0)
    try:
        load("a")
    finally:
        os.umask(usual)
    assert not any(path.stat().st_mode & 0o077 for path in (home, *home.rglob("*")))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_of_another_user_or_group_is_refused(home):
    disk_cache.private_folder("compiled")
    home.chmod(0o775)
    disk_cache.private_folder("compiled")  # its group is root's own
    os.chown(home, 0, 12345)
    with pytest.raises(hutch.BackendUnavailableError, match="written by other users"):
        disk_cache.private_folder("compiled")
    os.chown(home, 12345, 0)
    with pytest.raises(hutch.BackendUnavailableError, match="another user"):
        disk_cache.private_folder("compiled")


def test_the_oldest_files_make_room(monkeypatch):
    monkeypatch.setattr(disk_cache, "LARGEST_FOLDER", 300)
    folder = disk_cache.private_folder("compiled")
    for name, used in [("a", 3), ("b", 1), ("c", 2), ("d", 4)]:
        disk_cache.write_whole(f"{folder}/{name}", bytes(100))
        os.utime(f"{folder}/{name}", (used, used))
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_the_parser_agrees_with_wasmtime_on_damaged_modules():
    engine, chance = wasmtime.Engine(), random.Random(11)
    imports = "".join(f'(import "space{n}" "é{n}" (func))' for n in range(20))
    exports = "".join(f'(func (export "name{n}"))' for n in range(20))
    whole = wasmtime.wat2wasm(f'(module {imports} (memory (export "m") 1) {exports})')
    valid = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(8, len(damaged))] = chance.randrange(256)
        try:
            ours = parse_interface(bytes(damaged), "it")
        except hutch.PolicyError:
            ours = None
        try:
            module = wasmtime.Module(engine, bytes(damaged))
        except wasmtime.WasmtimeError:
            continue
        valid += 1
        assert ours.imports == [(each.module, each.name) for each in module.imports]
        functions = [each for each in module.exports if isinstance(each.type, wasmtime.FuncType)]
        assert ours.functions == [each.name for each in functions]
    assert valid > 30
