"""Ways to run code, for hutch and for what it is measured against.

Each `with_` takes the modules to preload, and returns `run(code) -> stdout` for Python. Each
`command_` returns `run(command, stdin) -> stdout`.

The sandboxing peers show the code what hutch does: the system and the interpreter read-only, a
place to write, no network and a clean environment. They are spared hutch's resource limits.
"""

import importlib
import os
import shutil
import subprocess
import sys
from functools import partial

import ordinary_user
from harness import Missing, Target, verify

import hutch

_SYSTEM = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
_READABLE = list(dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix]))

BACKEND = os.environ.get("HUTCH_BACKEND") or "native"
# By contender. Landlock is what many users get, so it is held to the same targets.
BACKENDS = {"hutch": BACKEND, "hutch, landlock": "landlock"}
BOTH = {"more_subjects": ["hutch, landlock"]}
_ORDINARY = "hutch, ordinary user"
_NEAR_NATIVE = 1.3

# The next process is forked ahead, reads its own script, and skips the interpreter's shutdown.
_FORKING = """\
import gc, os, sys
for module in sys.argv[1:]:
    __import__(module)
gc.freeze()
while True:
    if not os.fork():
        size = int(sys.stdin.buffer.readline() or os._exit(1))
        exec(sys.stdin.buffer.read(size), {"__name__": "__main__"})
        sys.stdout.flush()
        os._exit(0)
    if os.wait()[1]:
        break
    os.write(1, b"\\0")
"""


def output_of(command, stdin=None):
    source = {"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin}
    done = subprocess.run(command, capture_output=True, **source)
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


def on_all(contender, *args):
    """As `on_both`, and for an ordinary user too."""
    return on_both(contender, *args) | {_ORDINARY: partial(_as_ordinary_user, contender, *args)}


def targets(limit, against):
    """For the contenders of `on_all`: hutch has the limit, and the others stay near hutch."""
    others = ["hutch, landlock", _ORDINARY]
    return [Target(limit, against), Target(_NEAR_NATIVE, "hutch", subjects=others)]


def _as_ordinary_user(contender, *args):
    ordinary_user.become()
    require_backend(BACKEND)
    verify("cpus" in hutch.run("pass", backend=BACKEND).enforced, False)  # only a cgroup does that
    yield from contender(*args, BACKEND)


def with_hutch(preload=(), backend=BACKEND):
    require_backend(backend)
    return lambda code: hutch.run(code, backend=backend, preload=preload).check().stdout_bytes


def with_subprocess(preload=()):
    return lambda code: output_of([sys.executable, "-c", code])


def with_bare_fork(preload=()):
    """The floor: one fork of a started interpreter for each run, with no isolation at all."""
    command = [sys.executable, "-c", _FORKING, *preload]
    parent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def run(code):
        script, output = code.encode(), b""
        parent.stdin.write(b"%d\n%s" % (len(script), script))
        while not output.endswith(b"\0"):
            if not (chunk := parent.stdout.read(2**16)):
                raise RuntimeError("the forked process failed")
            output += chunk
        return output[:-1]

    return run


def with_bubblewrap(preload=()):
    run = command_in_bubblewrap()
    return lambda code: run([sys.executable, "-c", code])


def command_on_host():
    return output_of


def command_in_bubblewrap():
    if not (program := shutil.which("bwrap")):
        raise Missing("bwrap is not on PATH")
    prefix = [program, "--unshare-all", "--die-with-parent", "--new-session", "--clearenv"]
    prefix += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    prefix += ["--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in [*_READABLE, os.getcwd()]:
        link = path in _SYSTEM and os.path.islink(path)
        prefix += ["--symlink", os.readlink(path), path] if link else ["--ro-bind", path, path]
    return lambda command, stdin=None: output_of([*prefix, *command], stdin)


def command_in_sandlock():
    sandbox = _sandlock()
    piped = importlib.import_module("sandlock").StdioMode.PIPED

    def run(command, stdin=None):
        if stdin is None:
            return _sandlock_output(sandbox.run(command))
        with sandbox.popen(command, stdin=piped, stdout=piped) as process:
            with process.stdin:
                process.stdin.write(stdin)
            output = process.stdout.read()
            verify(process.wait().exit_code, 0)
        return output

    return run


def with_sandlock_fork(preload=()):
    run = side_by_side_in_sandlock(preload)
    return lambda code: run([code])


def side_by_side_in_sandlock(preload=()):
    """`Sandbox.fork`, its fastest way. Returns `run(scripts)`, which gives their merged output.

    A clone holds the caller's memory, and has no exit status. `reduce` is the documented way to
    get the clones' output.
    """
    reducer, cat = _sandlock(), shutil.which("cat")
    for module in preload:
        importlib.import_module(module)

    def run(scripts):
        sandbox = _sandlock(init_fn=lambda: None, work_fn=lambda clone: exec(scripts[clone], {}))
        return _sandlock_output(reducer.reduce([cat], sandbox.fork(len(scripts))))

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
