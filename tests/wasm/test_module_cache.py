import hashlib
import os
import random
import stat

import pytest

import hutch
from hutch._backends.wasm import store
from hutch._backends.wasm.outline import outline

wasmtime = pytest.importorskip("wasmtime")
compiled = pytest.importorskip("hutch._backends.wasm.compiled")

WASI = {"wasi_snapshot_preview1"}


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


class Shelf:
    """Modules that each export one function, and a record of which had to be compiled."""

    def __init__(self, engine=None):
        self.engine = engine or wasmtime.Engine()
        self.compiled = []

    def get(self, name, size=2):
        content = bytes(wasmtime.wat2wasm(f'(module (func (export "{name}")))'))

        def source():
            self.compiled.append(name)
            return content

        digest = hashlib.sha256(content).hexdigest()
        module = compiled.compiled_module(self.engine, digest, source, size)
        assert module.exports[0].name == name
        return module


def test_the_least_recently_used_module_leaves_memory_but_not_the_disk():
    shelf = Shelf()
    a, b = shelf.get("a"), shelf.get("b")
    assert shelf.get("a") is a
    shelf.get("c")
    assert shelf.get("a") is a
    assert shelf.get("b") is not b
    assert shelf.get("a", size=0) is not shelf.get("a", size=0)
    assert shelf.compiled == ["a", "b", "c"]


def test_the_disk_serves_only_an_engine_of_the_same_settings(home):
    Shelf().get("a")
    config = wasmtime.Config()
    config.epoch_interruption = True
    same, different, again = Shelf(), Shelf(wasmtime.Engine(config)), Shelf()
    for shelf in (same, different, again):
        shelf.get("a")
    assert (same.compiled, different.compiled, again.compiled) == ([], ["a"], [])
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.rglob("*.cwasm")} == {0o600}


def test_a_damaged_file_is_compiled_again(home):
    Shelf().get("a", size=0)
    (path,) = home.rglob("*.cwasm")
    path.unlink()
    path.write_bytes(b"junk")
    first, second = Shelf(), Shelf()
    first.get("a"), second.get("a")
    assert (first.compiled, second.compiled) == (["a"], [])


@pytest.mark.parametrize("folder", ["", "wasm", "wasm/v1/compiled"])
def test_a_folder_that_others_can_write_is_refused(home, folder):
    Shelf().get("a")
    (home / folder).chmod(0o777)
    with pytest.raises(hutch.BackendUnavailableError, match="chmod go-w"):
        Shelf().get("a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_of_another_user_or_group_is_refused(home):
    store.private_folder("compiled")
    home.chmod(0o775)
    store.private_folder("compiled")  # its group is root's own
    os.chown(home, 0, 12345)
    with pytest.raises(hutch.BackendUnavailableError, match="written by other users"):
        store.private_folder("compiled")
    os.chown(home, 12345, 0)
    with pytest.raises(hutch.BackendUnavailableError, match="another user"):
        store.private_folder("compiled")


def test_the_oldest_files_make_room(monkeypatch):
    monkeypatch.setattr(store, "LARGEST_FOLDER", 300)
    folder = store.private_folder("compiled")
    for name, used in [("a", 3), ("b", 1), ("c", 2), ("d", 4)]:
        store.write_whole(f"{folder}/{name}", bytes(100))
        os.utime(f"{folder}/{name}", (used, used))
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_an_invalid_module_a_missing_import_and_a_missing_export_are_named():
    engine = wasmtime.Engine()
    cut = bytes(wasmtime.wat2wasm('(module (func (export "a")))'))[:-2]
    with pytest.raises(hutch.PolicyError, match=r"not a valid WebAssembly module.*end"):
        compiled.compiled_module(engine, "0" * 64, lambda: cut, 1)
    module = wasmtime.Module(engine, '(module (import "env" "f" (func)) (func (export "g")))')
    with pytest.raises(hutch.PolicyError, match=r"not provided: 'env\.f'"):
        compiled.check_imports(module, WASI, "it")
    with pytest.raises(hutch.PolicyError, match=r"'_start'; it exports 'g'.*hutch\.Plugin"):
        compiled.check_export(module, "_start", "it")


def test_the_outline_agrees_with_wasmtime_on_damaged_modules():
    engine, chance = wasmtime.Engine(), random.Random(11)
    imports = "".join(f'(import "space{n}" "é{n}" (func))' for n in range(20))
    exports = "".join(f'(func (export "name{n}"))' for n in range(20))
    whole = wasmtime.wat2wasm(f'(module {imports} (memory (export "m") 1) {exports})')
    valid = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(8, len(damaged))] = chance.randrange(256)
        try:
            ours = outline(bytes(damaged), "it")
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
