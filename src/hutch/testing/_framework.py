"""The check framework: `Check`, its registry, and `Subject`, the backend under test."""

import asyncio
import inspect
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import SkipTest

from hutch._backends import registry
from hutch._model.errors import PolicyError
from hutch._model.languages import find_language
from hutch._model.policy import FIELDS
from hutch._model.result import Result
from hutch._runtime.sync_bridge import wait_for
from hutch._sandbox import run
from hutch._sandbox.options import Content, Setup, SetupOptions, parse_setup
from hutch._sandbox.sandbox import AsyncSandbox, Sandbox

_SETUP = {*SetupOptions.__annotations__, *FIELDS}


class Skipped(SkipTest):
    """The backend declares that it lacks what a check needs. Test runners report it as a skip."""


class Subject:
    """Opens sandboxes on the backend under test. Options that it refuses skip the check."""

    def __init__(self, options: Mapping[str, Any], cleanup: ExitStack) -> None:
        self._options = options
        self._cleanup = cleanup

    def options(self, **options: Any) -> dict[str, Any]:
        """The keywords for a sandbox or a run: the check's own on top of the caller's."""
        self._select(options)
        return {**self._options, **options}

    def sandbox(self, **options: Any) -> Sandbox:
        """A sandbox that is closed when the check ends, if not before."""
        box = Sandbox(**self.options(**options))
        self._cleanup.callback(box.close)
        return box

    def async_sandbox(self, **options: Any) -> AsyncSandbox:
        return AsyncSandbox(**self.options(**options))

    def run(self, code: Content, language: str | None = None, **options: Any) -> Result:
        return run.run(code, language, **self.options(**options))

    def host_folder(self) -> Path:
        """An empty folder of the caller's, removed when the check ends."""
        folder = tempfile.TemporaryDirectory(prefix="hutch-check-")
        return Path(self._cleanup.enter_context(folder)).resolve()

    @property
    def startup_time(self) -> float:
        """Seconds within which a command has surely started, for a limit that must not fire first.

        A sandbox with a kernel of its own is slower, and counts the host's load as its CPU time.
        """
        return 4 if self._select({}).backend.isolation == "vm" else 1

    def needs_enforced(self, *names: str) -> None:
        """Skip unless these are in `result.enforced` under the default policy."""
        if missing := sorted(set(names) - self._select({}).enforced):
            raise Skipped(f"the backend does not enforce {', '.join(missing)}")

    def needs_container(self) -> None:
        """Skip unless the sandbox has mounts and a loopback of its own."""
        self._select({"isolation": "container"})

    def is_container(self) -> bool:
        try:
            self.needs_container()
        except Skipped:
            return False
        return True

    def needs_processes(self) -> None:
        """Skip unless the code has an operating system: processes, threads, signals and sockets."""
        if reason := self._without_commands():
            raise Skipped(f"the backend has no processes: {reason}")

    def _without_commands(self) -> str | None:
        """The reason, if the backend declares that it starts no commands."""
        spec = self._setup({}).spec
        return wait_for(self._select({}).backend.check(spec)).get("commands")

    def needs_language(self, language: str) -> None:
        self.needs_program(find_language(language).program)

    def needs_program(self, program: str) -> None:
        with self.sandbox() as box:
            found = box.exec(f"command -v {shlex.quote(program)} || echo missing").check()
        if found.stdout == "missing\n":
            raise Skipped(f"the sandbox has no {program}")

    def _setup(self, options: Mapping[str, Any]) -> Setup:
        shared = {k: v for k, v in {**self._options, **options}.items() if k in _SETUP}
        return parse_setup(shared, (), single_use=False)

    def _select(self, options: Mapping[str, Any]) -> registry.Selected:
        # Select the backend separately, so that no other PolicyError is mistaken for a skip.
        setup = self._setup(options)
        backends = registry.candidates(setup.backend)
        try:
            return wait_for(registry.select(backends, setup.spec))
        except PolicyError as refusal:
            raise Skipped(str(refusal)) from None


Body = Callable[[Subject], object]


class Check:
    """One behaviour. Call it with a backend and any options that its sandboxes need.

    Attributes:
        name: The behaviour, such as "timeout_ends_detached_children".
        slow: Whether it takes minutes.
    """

    def __init__(self, body: Body, *, slow: bool) -> None:
        self.name: str = body.__name__
        self.slow = slow
        self._body = body

    def __call__(self, backend: registry.Choice, **options: Any) -> None:
        """Raise `AssertionError` if the backend behaves wrongly, or `Skipped` with the reason."""
        try:
            with ExitStack() as cleanup:
                self._try(Subject({**options, "backend": backend}, cleanup))
        except (AssertionError, Skipped):
            raise
        except Exception as error:
            raise AssertionError(f"{type(error).__name__}: {error}") from error

    def _try(self, subject: Subject) -> None:
        try:
            if inspect.iscoroutine(outcome := self._body(subject)):
                asyncio.run(outcome)
        except PolicyError as refusal:
            if (declared := subject._without_commands()) and declared in str(refusal):
                raise Skipped(str(refusal)) from None
            raise

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<hutch.testing.Check {self.name}>"


REGISTERED: defaultdict[str, list[Check]] = defaultdict(list)
"""Each module's checks, in the order of its source."""


def check(body: Body) -> None:
    """Register a function, blocking or async, as the check of its name."""
    REGISTERED[body.__module__].append(Check(body, slow=False))


def slow_check(body: Body) -> None:
    REGISTERED[body.__module__].append(Check(body, slow=True))
