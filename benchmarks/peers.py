"""Ways to run Python code. Each takes the modules to preload, and returns `run(code) -> stdout`.

The sandboxing peers show the code what hutch does: the system and the interpreter read-only, a
place to write, no network and a clean environment. They are spared hutch's resource limits.
"""

import importlib
import os
import shutil
import subprocess
import sys
from functools import partial

from harness import Missing

import hutch

_SYSTEM = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
_READABLE = list(dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix]))

BACKEND = os.environ.get("HUTCH_BACKEND") or "native"
# By contender. Landlock is what many users get, so it is held to the same targets.
BACKENDS = {"hutch": BACKEND, "hutch, landlock": "landlock"}
BOTH = {"more_subjects": ["hutch, landlock"]}


def output_of(command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode}: {done.stderr[-300:]!r}")
    return done.stdout


def require_backend(name):
    (info,) = (each for each in hutch.backends() if each.name == name)
    if not info.available:
        raise Missing(info.reason)


def on_both(contender, *args):
    """A contender for each of BACKENDS. It gets the backend's name after `args`."""
    return {name: partial(contender, *args, backend) for name, backend in BACKENDS.items()}


def with_hutch(preload=(), backend=BACKEND):
    require_backend(backend)
    return lambda code: hutch.run(code, backend=backend, preload=preload).check().stdout_bytes


def with_subprocess(preload=()):
    return lambda code: output_of([sys.executable, "-c", code])


def with_bubblewrap(preload=()):
    if not (program := shutil.which("bwrap")):
        raise Missing("bwrap is not on PATH")
    prefix = [program, "--unshare-all", "--die-with-parent", "--new-session", "--clearenv"]
    prefix += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    prefix += ["--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in _READABLE:
        link = path in _SYSTEM and os.path.islink(path)
        prefix += ["--symlink", os.readlink(path), path] if link else ["--ro-bind", path, path]
    return lambda code: output_of([*prefix, sys.executable, "-c", code])


def with_sandlock(preload=()):
    """`Sandbox.run`, which starts a new interpreter."""
    sandbox = _sandlock()
    return lambda code: _sandlock_output(sandbox.run([sys.executable, "-c", code]))


def with_sandlock_fork(preload=(), clones=1):
    """`Sandbox.fork`, its fastest way. A clone holds the caller's memory, and has no exit status.

    `reduce` is the documented way to get the clones' output.
    """
    reducer, cat = _sandlock(), shutil.which("cat")
    for module in preload:
        importlib.import_module(module)

    def run(code):
        sandbox = _sandlock(init_fn=lambda: None, work_fn=lambda _: exec(code, {}))
        return _sandlock_output(reducer.reduce([cat], sandbox.fork(clones)))

    return run


def _sandlock(**options):
    try:
        import sandlock
    except ImportError:
        raise Missing("sandlock is not installed") from None
    if sandlock.landlock_abi_version() < (needed := sandlock.min_landlock_abi()):
        raise Missing(f"sandlock needs a kernel with Landlock ABI {needed}")
    readable = [*_READABLE, "/dev/urandom"]
    writable = [os.getcwd(), os.devnull]
    return sandlock.Sandbox(fs_readable=readable, fs_writable=writable, clean_env=True, **options)


def _sandlock_output(result):
    if not result.success:
        raise RuntimeError(f"{result.error or result.exit_code}: {result.stderr[-300:]!r}")
    return result.stdout
