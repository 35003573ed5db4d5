"""Which template a sandbox needs: everything that an interpreter fixes when it starts."""

import math
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from hutch._backends.native import runtimes, view
from hutch._model.errors import PolicyError
from hutch._model.languages import Language, languages
from hutch._model.operations import DEFAULT_WORKDIR, Spec
from hutch._model.security import numeric_user

SCRATCH = ("/tmp", view.HOME)

_DEFAULT_USER = (1000, 1000)
_THREAD_POOLS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "GOMAXPROCS"),
)
# A template is made for the values of these. They name no file and hold no secret.
_KEYED = frozenset(
    {"LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "PYTHONHASHSEED", "PYTHONUNBUFFERED"}
    | {"PYTHONDONTWRITEBYTECODE", "PYTHONIOENCODING", "PYTHONUTF8", "PYTHONOPTIMIZE"}
)
# Any other variable that begins like this is read at start-up, so it takes a new interpreter.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "MALLOC_", "GLIBC_", "LOCPATH", "TZDIR")

_BOOT = (
    "import sys; started_with = set(sys.modules); "
    f"sys.path[0] = {view.PACKAGE_PARENT!r}; "
    "from hutch._linux.template import main; main(started_with)"
)


class Recipe(NamedTuple):
    python: runtimes.Python
    programs: tuple[tuple[str, str], ...]
    """The languages' programs that the caller has, and where."""
    startup_env: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]
    user: tuple[int, int]
    host_network: bool
    project_python: tuple[str, ...] = ()
    """What the project's virtual environment is built on."""

    @property
    def guest_python(self) -> runtimes.Python:
        return self.python if self.python.forkable else runtimes.own_python()

    def env(self) -> dict[str, str]:
        """The template's environment, and what each command's starts from."""
        folders = [os.path.dirname(path) for _, path in self.programs]
        own = [folder for folder in folders if folder not in view.SYSTEM_PATH]
        # A link to a virtual environment's interpreter would not find the environment.
        first = [os.path.dirname(self.python.executable)] if _is_venv(self.python) else []
        search_path = dict.fromkeys([*first, view.PROGRAM_LINKS, *own, *view.SYSTEM_PATH])
        env = {"PATH": ":".join(search_path), "HOME": view.HOME, "LANG": "C.UTF-8"}
        if self.python.user_base:
            env["PYTHONUSERBASE"] = self.python.user_base
        return env | dict(self.startup_env)

    def plan(self) -> dict[str, Any]:
        """What the broker needs in order to start the template."""
        paths = [*self.python.paths, *self.guest_python.paths, *self.project_python]
        for _, program in self.programs:
            paths += runtimes.program_paths(program)
        links = {name: path for name, path in self.programs if "/" not in name}
        links["python3"] = self.python.executable
        folders = (DEFAULT_WORKDIR, *SCRATCH)
        return {
            "view": view.build(paths, links, folders, self.user, self.host_network),
            "user": self.user,
            "argv": [self.guest_python.executable, "-c", _BOOT],
            "env": self.env(),
        }

    def starts_warm(self, env: Mapping[str, str]) -> bool:
        fixed = dict(self.startup_env)
        for name, value in env.items():
            if name in _KEYED or name in fixed:
                if fixed.get(name) != value:
                    return False
            elif name.startswith(_READ_AT_START) and name != "PYTHONPATH":
                return False
        return self.python.forkable


def recipe_for(spec: Spec) -> Recipe:
    recipe = _recipe(spec, os.environ.get("PATH", os.defpath), languages())
    if spec.project:  # not cached: its environment may be rebuilt
        paths = runtimes.project_python(spec.project)
        more = tuple(path for path in paths if path not in recipe.python.paths)
        return recipe._replace(project_python=more)
    return recipe


def thread_pools(cpus: float | None) -> dict[str, str]:
    """Libraries size their pools by the host's cores, which would use up `processes`."""
    return dict.fromkeys(_THREAD_POOLS, str(math.ceil(cpus))) if cpus else {}


@lru_cache(maxsize=64)
def _recipe(spec: Spec, search_path: str, table: tuple[Language, ...]) -> Recipe:
    policy = spec.policy
    python = (
        runtimes.named_python(spec.python, search_path) if spec.python else runtimes.own_python()
    )
    if spec.preload and not python.forkable:
        raise PolicyError(f"preload needs CPython 3.11 or later, which {python.executable} is not")
    preload = spec.preload if spec.warm else ()
    startup_env = {name: value for name, value in policy.env.items() if name in _KEYED}
    if preload:
        startup_env |= thread_pools(policy._limits.cpus)
        startup_env |= {name: policy.env[name] for name in _THREAD_POOLS if name in policy.env}
    programs = {"python": python.executable}
    for program in {language.program for language in table} - programs.keys():
        if path := runtimes.locate(program, search_path):
            programs[program] = path
    return Recipe(
        python,
        tuple(sorted(programs.items())),
        tuple(sorted(startup_env.items())),
        preload,
        numeric_user(policy.security) or _DEFAULT_USER,
        policy.network == "host",
    )


def _is_venv(python: runtimes.Python) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(python.executable), "..", "pyvenv.cfg"))
