"""Real interpreters that find libpython in the ways that people's builds do."""

import subprocess
from pathlib import Path

import pytest

SYSTEM_PYTHON = "/usr/bin/python3"

_MAIN = "int Py_BytesMain(int, char **); int main(int n, char **a) { return Py_BytesMain(n, a); }"
_FACTS = "import os, sysconfig; print(sysconfig.get_config_var('INSTSONAME'), os.__file__)"


def build_python(prefix, *, by_origin=False):
    """The system's, with its library renamed. Unless `by_origin`, it needs LD_LIBRARY_PATH."""
    name, landmark = subprocess.check_output([SYSTEM_PYTHON, "-c", _FACTS], text=True).split()
    library = next(Path("/usr/lib").glob(f"*/{name}"), None)
    if library is None or not name.endswith(".so.1.0"):
        pytest.skip("the system's Python has no shared library")
    renamed = name.replace(".so.1.0", ".so.9.9")
    for part in ("bin", "lib"):
        (prefix / part).mkdir(parents=True)
    content = library.read_bytes().replace(name.encode(), renamed.encode())
    (prefix / "lib" / renamed).write_bytes(content)
    (prefix / "lib" / Path(landmark).parent.name).symlink_to(Path(landmark).parent)
    # The program records the name that the library gives itself, so a stub can dictate that.
    needed = f"$ORIGIN/../lib/{renamed}" if by_origin else renamed
    stub, python = prefix / "stub.so", prefix / "bin/python3"
    _compile("int Py_BytesMain() { return 1; }", "-shared", f"-Wl,-soname,{needed}", "-o", stub)
    _compile(_MAIN, stub, "-o", python)
    stub.unlink()
    return str(python)


def build_library(path, source="", *options):
    """`options` may name the libraries that it needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _compile(
        source, "-shared", "-fPIC", f"-Wl,--no-as-needed,-soname,{path.name}", *options, "-o", path
    )
    return path


def _compile(source, *options):
    subprocess.run(["cc", "-xc", "-", "-xnone", *options], input=source.encode(), check=True)
