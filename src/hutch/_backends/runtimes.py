"""Finding the caller's interpreters and compilers, and the folders that each one needs."""

import os
import site
import sys
from functools import cache
from typing import Any, NamedTuple

from hutch._backends.host_folders import below, trace
from hutch._model.errors import PolicyError
from hutch._model.spelling import missing_path, quote

# The parts of an installation that hold programs. The rest may be someone's project.
_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_CONDA_PARTS = ("ssl", "etc/fonts", "x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu")
_ONLY_A_VENV = frozenset((*_PARTS, "etc", "man", ".gitignore", ".lock", "CACHEDIR.TAG"))
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_SCRIPTS = "../../../bin/"  # as a package's RECORD names them
_SHIM_FOLDERS = ("/shims/", "/.volta/bin/")
_PROBE_TIMEOUT = 30

_PROBE = """\
import json, site, sys
print(json.dumps(dict(executable=sys.executable, prefixes=[sys.prefix, sys.base_prefix],
    path=sys.path, user_base=site.ENABLE_USER_SITE and site.USER_BASE,
    forkable=sys.implementation.name == "cpython" and sys.version_info >= (3, 11))))
"""


class Python(NamedTuple):
    executable: str
    paths: tuple[str, ...]
    user_base: str | None
    """Where `pip install --user` put packages, if there are any."""
    forkable: bool
    """Whether the guest can run on it, so that a fork can stand in for it."""


def which(program: str, search_path: str) -> str | None:
    """As `shutil.which`, which is slow to import. The working directory is never searched."""
    for folder in filter(os.path.isabs, search_path.split(os.pathsep)):
        path = os.path.join(folder, program)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return None


def locate(program: str, search_path: str) -> str | None:
    """Where a language's program really is."""
    path = which(program, os.path.dirname(program) if os.path.isabs(program) else search_path)
    if path and program == "node" and any(mark in path for mark in _SHIM_FOLDERS):
        return _behind_shim(path)
    if path and "ccache" in os.path.realpath(path):  # it would need the caller's cache
        return which(program, os.defpath)
    return path


@cache
def _behind_shim(shim: str) -> str | None:
    """A version manager's stand-in reads the home folder, so it cannot run inside."""
    import subprocess

    answer = subprocess.run([shim, "-p", "process.execPath"], capture_output=True, text=True)
    return answer.stdout.strip() if answer.returncode == 0 else None


@cache
def own_python() -> Python:
    return _describe(
        executable=sys.executable,
        prefixes=[sys.prefix, sys.base_prefix],
        path=[os.path.abspath(entry) for entry in sys.path if entry],
        user_base=site.USER_BASE if site.ENABLE_USER_SITE else None,
        forkable=True,
    )


@cache
def named_python(name: str, search_path: str) -> Python:
    """Ask the interpreter that `python=` names about itself. A virtual environment will do too."""
    import json
    import subprocess

    path = name if os.path.isabs(name) else which(name, search_path)
    if path is None:
        raise PolicyError(f"python={quote(name)} is not on PATH; give the interpreter's path")
    path = os.path.join(path, "bin", "python") if os.path.isdir(path) else path
    if not os.path.exists(path):
        raise missing_path("python", path)
    try:
        answer = subprocess.run(
            [path, "-E", "-c", _PROBE],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT,
        )
        facts: dict[str, Any] = json.loads(answer.stdout.splitlines()[-1])
        return _describe(**facts)
    except (OSError, ValueError, IndexError, TypeError, subprocess.TimeoutExpired):
        raise PolicyError(f"python={quote(name)} did not run as Python 3; check the path") from None


def _describe(
    executable: str, prefixes: list[str], path: list[str], user_base: str | None, forkable: bool
) -> Python:
    # An editable install adds its project to the path. That stays out of sight.
    packages = [
        entry for entry in path if entry.endswith(_PACKAGE_FOLDERS) and os.path.isdir(entry)
    ]
    paths = [executable, *packages]
    for prefix in prefixes:
        libraries = [entry for entry in path if entry.startswith(f"{prefix}/lib")]
        paths += _installation(prefix) or libraries
    has_user_packages = user_base and any(entry.startswith(user_base) for entry in packages)
    return Python(executable, tuple(paths), user_base if has_user_packages else None, forkable)


def project_python(project: str) -> tuple[str, ...]:
    """The installation that a project's `.venv` is built on.

    An earlier sandbox could have changed the link. So nothing is run, and the link counts only if
    it leads to an interpreter with its standard library, outside the project.
    """
    link = f"{project}/.venv/bin/python"
    if not os.path.isfile(link):
        return ()
    *steps, executable = trace(link)
    folder = os.path.dirname(executable)
    prefix = os.path.dirname(folder)
    if below(executable, project) or not _is_named_for_python(executable):
        return ()
    libraries = [path for path in _libraries(prefix) if os.path.exists(f"{path}/os.py")]
    if os.path.basename(folder) != "bin" or not libraries:
        return ()
    # The name by which the environment knows it, which may have links of its own.
    targets = [os.readlink(step) for step in steps if below(step, project) and os.path.islink(step)]
    names = [path for path in targets if os.path.realpath(path) == executable and path[0] == "/"]
    return (executable, *names, *(_installation(prefix) or libraries))


def program_paths(program: str) -> list[str]:
    """A program that was found on PATH, and the installation that it is part of."""
    folder = os.path.dirname(os.path.realpath(program))
    if os.path.basename(folder) != "bin":
        return [program]
    prefix = os.path.dirname(folder)
    # A project's own bin/ folder is no installation, and its lib/ is none of the code's business.
    is_installation = any(os.path.isdir(f"{prefix}/{part}") for part in ("include", "conda-meta"))
    return [program, *(_installation(prefix) if is_installation else [])]


def _installation(prefix: str) -> list[str]:
    """Nothing if the prefix is a home folder, whose `share` and `bin` are a person's own."""
    home = os.path.realpath(os.path.expanduser("~"))
    is_venv = os.path.exists(f"{prefix}/pyvenv.cfg")
    if is_venv and not _ONLY_A_VENV.issuperset(os.listdir(prefix)):
        return _venv_among_other_files(prefix)
    if os.path.realpath(prefix) in (home, f"{home}/.local"):
        return []
    parts = _PARTS + (_CONDA_PARTS if os.path.isdir(f"{prefix}/conda-meta") else ())
    return [path for part in parts if os.path.exists(path := os.path.join(prefix, part))]


def _venv_among_other_files(prefix: str) -> list[str]:
    """After `python -m venv .`, the project's own files may share `bin` and `lib` with it."""
    import glob

    libraries = _libraries(prefix)
    names = {"pyvenv.cfg", *filter(_is_named_for_python, glob.glob("bin/py*", root_dir=prefix))}
    for library in libraries:
        for record in glob.glob(f"{glob.escape(library)}/site-packages/*.dist-info/RECORD"):
            with open(record, errors="surrogateescape") as lines:
                installed = (line.partition(",")[0] for line in lines)
                names |= {f"bin/{os.path.basename(n)}" for n in installed if n.startswith(_SCRIPTS)}
    return [*libraries, *(f"{prefix}/{name}" for name in sorted(names))]


def _libraries(prefix: str) -> list[str]:
    """Such as `lib/python3.12`."""
    folders = filter(os.path.isdir, (f"{prefix}/lib", f"{prefix}/lib64"))
    paths = (f"{folder}/{name}" for folder in folders for name in sorted(os.listdir(folder)))
    return list(filter(_is_named_for_python, paths))


def _is_named_for_python(path: str) -> bool:
    return os.path.basename(path).rstrip("0123456789.t") in ("python", "pypy")
