"""Building CPython into a component, once for each version of what goes into it."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import wasmtime
from wasmtime.component import Component

from hutch._backends.wasm import inside
from hutch._model.errors import BackendError
from hutch._runtime.package_files import PACKAGE
from hutch._wasm_modules.disk_cache import private_folder, write_whole

_INSIDE = Path(inside.__path__[0])
_HOST_MODULE = Path(PACKAGE, "_guest/kernels/python_host.py")
_COMPONENTIZE = "import sys, componentize_py; sys.exit(componentize_py.script())"


def load(engine: wasmtime.Engine, announce: Callable[[str], None]) -> Component:
    folder = Path(private_folder("cpython"))
    path = folder / f"{_fingerprint(engine)}.cwasm"
    if found := _open(engine, path):
        return found
    announce("building CPython for WebAssembly. That takes about half a minute, once")
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if found := _open(engine, path):  # another process has built it meanwhile
            return found
        component = _componentize(folder.with_suffix(".build"))
        write_whole(str(path), Component(engine, component).serialize())
    return Component.deserialize_file(engine, str(path))


def _open(engine: wasmtime.Engine, path: Path) -> Component | None:
    try:
        os.utime(path)  # for LRU eviction
        return Component.deserialize_file(engine, str(path))
    except (OSError, wasmtime.WasmtimeError):
        return None


def _sources() -> list[Path]:
    return [*sorted(_INSIDE.glob("*.*")), _HOST_MODULE]


def _builder() -> Path:
    spec = find_spec("componentize_py")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _fingerprint(engine: wasmtime.Engine) -> str:
    """Even an empty component records wasmtime's version, its settings and the processor's."""
    digest = hashlib.sha256(Component(engine, "(component)").serialize())
    for path in _sources():
        digest.update(path.read_bytes())
    for installed in sorted(_builder().parent.glob("componentize_py-*")):
        digest.update(installed.name.encode())
    return digest.hexdigest()[:32]


def _componentize(scratch: Path) -> bytes:
    shutil.rmtree(scratch, ignore_errors=True)  # left by a build that was killed
    try:
        package = scratch.joinpath(*inside.__name__.split("."))
        shutil.copytree(_INSIDE, package, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(_HOST_MODULE, scratch / "host.py")
        (scratch / "_hutch_main.py").write_text(f"from {inside.__name__}.script import WitWorld\n")
        # It would otherwise take in the caller's packages.
        (scratch / "empty" / "site-packages").mkdir(parents=True)
        env = {"VIRTUAL_ENV": str(scratch / "empty"), "TMPDIR": str(scratch)}
        builder = [sys.executable, "-P", "-c", _COMPONENTIZE, "--wit-path", f"{package}/world.wit"]
        done = subprocess.run(
            [*builder, "componentize", "_hutch_main", "--output", "python.wasm"],
            cwd=scratch,
            env=os.environ | env | {"PYTHONPATH": str(_builder().parent)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise BackendError(f"componentize-py could not build CPython: {done.stderr[-1500:]}")
        return (scratch / "python.wasm").read_bytes()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
