"""One sandbox whose guest is a new interpreter, from its start to the removal of what it used."""

import asyncio
import contextlib
import os
import subprocess
import sys
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from hutch._host_folders.resolve import HostFolders, find_host_folders, needs_host_folders
from hutch._launch import transport
from hutch._launch.local_launch import LocalLaunch
from hutch._launch.programs.environment import thread_pools
from hutch._launch.sandbox_key import SandboxKey
from hutch._launch.spawned import cgroups
from hutch._launch.template_key import TemplateKey
from hutch._model.errors import BackendError
from hutch._model.operations import Spec
from hutch._os import locked_dirs
from hutch._runtime import event_loop, package_files, resource_errors
from hutch._runtime.process_state import Descriptor

if TYPE_CHECKING:
    from hutch._storage.workspaces import WorkspaceLock
    from hutch._wire.confinement_plan import Plan
    from hutch._wire.control_messages import SpawnedStart
    from hutch._wire.settings import DiskSettings

PACKAGE = os.path.realpath(package_files.PACKAGE)

_START_TIMEOUT = 300  # a large preload on a cold disk
_TIME_TO_EXIT = 2
_KILL_TIMEOUT = 60


class Invocation(NamedTuple):
    """How one guest is started."""

    argv: list[str]
    """Ends by running `SpawnedLaunch._guest_argv`, with standard input left as it is."""
    env: dict[str, str]
    """The guest's, and what every command's starts from."""
    disk: "DiskSettings"
    plan: "Plan | None" = None
    descriptors: tuple[int, ...] = ()
    """For the program to inherit."""


class SpawnedLaunch(LocalLaunch):
    """Each backend has a subclass, which says how its guest is started."""

    entry_point: ClassVar[str] = "hutch._guest.entry.spawned"
    """The module whose `main` the guest runs."""

    def __init__(self, spec: Spec) -> None:
        # macOS's own libraries do not survive a fork.
        self._spec = spec._replace(warm=False) if sys.platform == "darwin" else spec
        super().__init__(SandboxKey.of(self._spec))
        self._host = HostFolders([], [], [])
        self._workspace: WorkspaceLock | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._held = contextlib.ExitStack()  # until the last process has gone
        self._until_started = contextlib.ExitStack()

    def _prepare(self) -> Invocation:
        """In a thread, with `_template_key`, `_host` and `_workspace` set. May set `workdir`."""
        raise NotImplementedError

    def _force_exit(self, process: subprocess.Popen[bytes]) -> None:
        """The guest does not exit by itself. Make `process` end the sandbox, and then itself."""
        process.terminate()

    def _guest_argv(self, package_parent: str = os.path.dirname(PACKAGE)) -> list[str]:
        return self._template_key.guest_argv(self.entry_point, package_parent)

    def _make_locked_dir(self, parent: str) -> str:
        """A folder that is removed with the sandbox, or by the next if the caller is killed."""
        locked_dirs.sweep(parent, locked_dirs.remove_tree)
        folder, lock = locked_dirs.create_locked(parent)
        self._held.callback(Descriptor(lock).close)
        self._held.callback(locked_dirs.remove_tree, folder)
        return folder

    async def start(self) -> None:
        try:
            start = await event_loop.uninterrupted(event_loop.in_thread(self._spawn))
            await self._await_guest(start)
        except BaseException as error:
            if hasattr(self, "socket"):
                self.socket.close()
            await event_loop.uninterrupted(self.destroy())
            if isinstance(error, OSError):
                raise resource_errors.cannot("start a sandbox", error) from error
            raise

    def _spawn(self) -> "SpawnedStart":
        spec = self._spec
        self._template_key = TemplateKey.of(spec)
        if needs_host_folders(spec):
            self._host = find_host_folders(spec)
        if spec.workspace is not None:
            from hutch._storage import workspaces

            self._workspace = workspaces.lock_workspace(spec.workspace)
            self._held.callback(self._workspace.release)
        with self._until_started:
            invocation = self._prepare()
            env = thread_pools(self.limits.cpus) | invocation.env
            env.update(self._template_key.startup_env)
            self._start_process(invocation, env)
        locked = cgroups.LockedCgroupTree()
        self._held.callback(locked.release)
        if locked.tree:
            self._start_metering(locked.tree)
        self._set_environment(self._template_key, dict(env))
        if spec.project:
            self._environment.adopt_project(spec, self.workdir)
        return {
            "type": "spawned",
            "plan": invocation.plan,
            "settings": {
                "alone": self.single_use,
                "cgroups": bool(locked.tree),
                "profile": "",
                "disk": invocation.disk,
            },
            "env": env,
            "preload": self._template_key.preload,
        }

    def _start_process(self, invocation: Invocation, env: dict[str, str]) -> None:
        theirs = self._until_started.enter_context(self._open_channel())
        self._stderr, output = map(Descriptor, os.pipe())
        self._held.callback(self._stderr.close)
        self._until_started.callback(output.close)
        self._process = subprocess.Popen(
            invocation.argv,
            stdin=theirs.fileno(),
            stdout=output.fileno(),
            stderr=output.fileno(),
            cwd="/",
            env=env,
            pass_fds=invocation.descriptors,
            start_new_session=True,
        )

    async def _await_guest(self, start: "SpawnedStart") -> None:
        python = self._template_key.programs.python.executable
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                failure = await transport.start_guest(self.socket, start, python)
        except TimeoutError:
            raise BackendError(f"a sandbox did not start in {_START_TIMEOUT} s") from None
        except EOFError:
            lines = transport.read_available(self._stderr).strip().splitlines()
            raise self._setup_error(" ".join(lines[-3:])) from None
        if failure:
            raise BackendError(f"cannot confine a sandbox: {failure['error']}")

    def _setup_error(self, error_text: str) -> Exception:
        return BackendError(f"a sandbox ended as it started: {error_text!r}")

    async def destroy(self) -> None:
        try:
            if self.meter:
                self.meter.kill()  # also lifts the CPU quota, which would slow their exit
            if self._process:
                await self._await_exit(self._process)
            self._remove_cgroups()
        finally:
            await event_loop.in_thread(self._held.close)

    async def _await_exit(self, process: subprocess.Popen[bytes]) -> None:
        exited = event_loop.background(event_loop.in_thread(process.wait))
        if not await event_loop.within(_TIME_TO_EXIT, exited):
            self._force_exit(process)
            if not await event_loop.within(_KILL_TIMEOUT, exited):
                process.kill()
