"""A Python that finds its library through LD_LIBRARY_PATH, or beside itself."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from native_callers import put
from support_builds import build_library, build_python
from support_needs import require_backend

from hutch._launch.programs import elf

pytest_plugins = ["native_callers"]
pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.needs("cc")]

USES_ITS_LIBRARY = "print('.so.9.9' in open('/proc/self/maps').read())"
EVERY_WAY = f"""
    with hutch.Sandbox(backend=os.environ["BACKEND"]) as box:
        results = [box.run({USES_ITS_LIBRARY!r}), box.exec(["python3", "-c", {USES_ITS_LIBRARY!r}])]
    print(*(result.stdout + result.stderr for result in results), sep="", end="")
"""


@pytest.fixture
def loaded(caller):
    """As after `module load`."""
    caller.python = build_python(caller.folder / "python")
    (library,) = caller.folder.glob("python/lib/libpython*")
    (libraries := caller.folder / "lib").mkdir()
    library.rename(libraries / "libreal.so.9.9")
    (libraries / library.name).symlink_to("libreal.so.9.9")
    assert subprocess.run([caller.python, "-V"], env={}, capture_output=True).returncode
    caller.env["LD_LIBRARY_PATH"] = str(libraries)
    return caller


@pytest.mark.parametrize("backend", ["native", "landlock", "bubblewrap", "firejail", "host"])
def test_every_local_backend_starts(loaded, backend):
    require_backend(backend)
    if backend == "firejail" and loaded.uid != os.geteuid():
        pytest.skip("firejail needs a user with an account")
    loaded.env["BACKEND"] = backend
    assert loaded.do(EVERY_WAY) == "True\n" * 2


def test_a_library_named_by_its_origin_is_found(caller):
    caller.python = build_python(caller.folder / "python", by_origin=True)
    caller.env["BACKEND"] = "native"
    assert caller.do(EVERY_WAY) == "True\n" * 2


def test_such_a_python_can_be_named(caller):
    python = build_python(caller.folder / "python")
    caller.env["LD_LIBRARY_PATH"] = str(caller.folder / "python/lib")
    assert caller.output(USES_ITS_LIBRARY, python=python) == "True\n"


@pytest.mark.parametrize("name", ["app", "lib64"])
def test_only_the_shared_libraries_of_a_folder_are_shown(loaded, name):
    top = put(loaded.folder, {f"{name}/key": "", f"{name}/key.so.txt": "", "libhere.so": ""})
    build_library(top / name / "libown.so.1")
    (top / name / "libkey.so").symlink_to("key")
    loaded.env["LD_LIBRARY_PATH"] += f"::.:{top}/{name}:{top}/absent"
    said = loaded.sh(f"echo $LD_LIBRARY_PATH; ls {top}/{name}; test ! -e {top}/libhere.so").split()
    assert said == [f"{top}/lib:{top}/{name}", "libown.so.1"]
    loaded.sh(f"touch {name}/new {name}/key", project=top)


@pytest.mark.parametrize("library", ["libcudart.so.12", "libz.so.1", "libpython3.1.so.1.0"])
def test_a_path_that_python_does_not_need_is_not_passed_on(caller, library):
    given = build_library(caller.folder / "lib" / library)
    for systems in Path("/usr/lib").glob(f"*/{library}"):
        shutil.copy(systems, given)
    caller.env["LD_LIBRARY_PATH"] = str(given.parent)
    caller.sh(f'test ! -e {given.parent} && test -z "$LD_LIBRARY_PATH"')
    caller.sh(f"rm lib/{library}", project=caller.folder)


def test_nor_is_that_of_a_conda_environment(caller):
    prefix = os.environ.get("HUTCH_TEST_CONDA") or pytest.skip("HUTCH_TEST_CONDA is not set")
    caller.env["LD_LIBRARY_PATH"] = f"{prefix}/lib"
    for options in ({}, {"python": prefix}):
        assert caller.sh('echo "$LD_LIBRARY_PATH"', **options) == "\n"


def with_module(prefix, *options, source=""):
    """A Python that starts by itself, and has one standard extension module."""
    python = build_python(prefix, by_origin=True)
    (library,) = prefix.glob("lib/python3*")
    parts = [part for part in library.resolve().iterdir() if part.name != "lib-dynload"]
    library.unlink()
    build_library(library / "lib-dynload/_module.so", source, *options)
    for part in parts:
        (library / part.name).symlink_to(part)
    return python


def gets_the_path(caller, python, folder):
    caller.env["LD_LIBRARY_PATH"] = str(folder)
    return caller.sh('echo -n "$LD_LIBRARY_PATH"', python=python) == str(folder)


@pytest.mark.parametrize(
    ("search_path", "is_needed"),
    [
        ("-Wl,-rpath,/absent", True),
        ("-Wl,-rpath,{top}/given", True),  # which a sandbox is not shown
        ("-Wl,--enable-new-dtags,-rpath,$ORIGIN/../..", True),  # which holds for one step only
        ("-Wl,--disable-new-dtags,-rpath,$ORIGIN/../..", False),
    ],
)
def test_the_needs_of_an_extension_module_count(own_caller, search_path, is_needed):
    top = own_caller.folder
    inner = build_library(top / "given/libinner.so.1")
    outer = build_library(top / "given/libouter.so.1", "", inner)
    python = with_module(top / "python", outer, search_path.format(top=top))
    for library in (inner, outer):
        shutil.copy(library, top / "python/lib")
    assert gets_the_path(own_caller, python, top / "given") == is_needed


@pytest.mark.parametrize(("called", "is_needed"), [("newer", True), ("mq_open", False)])
def test_a_library_is_needed_if_the_systems_is_too_old(own_caller, called, is_needed):
    top = own_caller.folder
    given = build_library(top / "given/librt.so.1", "int newer() { return 0; }")
    source = f"int {called}(); int use() {{ return {called}(); }}"
    python = with_module(top / "python", given, source=source)
    assert gets_the_path(own_caller, python, given.parent) == is_needed


def test_a_pythons_own_library_is_needed_though_the_system_has_one_of_that_name(own_caller):
    top = own_caller.folder
    python = with_module(top / "python", own := build_library(top / "librt.so.1"))
    shutil.copy(own, top / "python/lib")
    assert gets_the_path(own_caller, python, top / "python/lib")


def test_the_python_of_a_projects_environment_counts(own_caller):
    python = build_python(own_caller.folder / "python")
    link = put(own_caller.folder / "app", {".venv/bin/activate": ""}) / ".venv/bin/python"
    link.symlink_to(python)
    own_caller.env["LD_LIBRARY_PATH"] = str(own_caller.folder / "python/lib")
    assert own_caller.output(USES_ITS_LIBRARY, project=own_caller.folder / "app") == "True\n"


def test_a_damaged_library_is_read_without_an_error(tmp_path):
    source = "int puts(); int own() { return puts(); }"
    path = build_library(tmp_path / "liba.so", source, "-fno-builtin", "-Wl,-rpath,$ORIGIN/b:c")
    links = elf.links(str(path))
    assert (links.needed, links.rpath + links.runpath) == (("libc.so.6",), (f"{tmp_path}/b",))
    assert (elf.imports(str(path)), "own" in elf.exports(str(path))) == ({"puts"}, True)
    whole, chance = path.read_bytes(), random.Random(0)
    for _ in range(300):
        damaged = bytearray(whole[: chance.choice([len(whole)] * 9 + [chance.randrange(99)])])
        for place in chance.sample(range(len(damaged)), len(damaged) // 50):
            damaged[place] = chance.choice([0, 1, 0x7F, 0xFF])
        path.write_bytes(damaged)
        found = [*sum(elf.links(str(path)), ()), *elf.imports(str(path)), *elf.exports(str(path))]
        assert "\0" not in "".join(found)
    os.mkfifo(fifo := str(tmp_path / "fifo"))
    assert (elf.machine(fifo), elf.links(fifo)) == (None, elf.DynamicSection())
