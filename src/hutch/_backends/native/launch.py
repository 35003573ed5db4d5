"""One native sandbox, from the fork of its guest to the removal of what it used."""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hutch._backends import reactor
from hutch._backends.forks import Descriptor, closed_on_fork
from hutch._backends.guest.launch import Launch, Meter
from hutch._backends.host_folders import HostFolders
from hutch._backends.native.helpers import is_host_root
from hutch._backends.native.plan import DISK_PLACE, Shape, make_plan
from hutch._backends.native.recipe import thread_pools
from hutch._backends.native.template import Template, receive
from hutch._linux import claims, messages
from hutch._linux.cgroup import Cgroup
from hutch._model.errors import BackendError, BackendUnavailableError, PolicyError
from hutch._model.operations import Allowance
from hutch._model.spelling import quote

if TYPE_CHECKING:
    from hutch._backends.workspaces import Lease

NO_HOST_FOLDERS = HostFolders([], [], [])

_NOBODY = 65534
_START_TIMEOUT = 60
_TIME_TO_EXIT = 1.0
_SOCKET_BUFFER = 2**20
_MISPLACED = (errno.EROFS, errno.ENOTDIR, errno.EINVAL, errno.EEXIST)


class NativeLaunch(Launch):
    meter: Cgroup | None = None

    def __init__(self, template: Template, shape: Shape, lease: "Lease | None" = None) -> None:
        self.workdir = shape.workdir
        self._programs = dict(template.recipe.programs)
        self._warm = shape.warm
        self.shell = "bash" if "bash" in self._programs else "/bin/sh"
        self.limits = shape.limits
        self.single_use = shape.single_use
        self.env: Mapping[str, str] = thread_pools(shape.limits.cpus) | template.env
        self._template = template
        self._shape = shape
        self._lease = lease
        self._guest: Descriptor | None = None
        self._scratch: str | None = None
        self._separate: list[Cgroup] = []
        self._lingering: list[Cgroup] = []

    async def start(self, host: HostFolders) -> None:
        """Raises `EOFError` if the template has gone. Must not be cancelled."""
        self._template.sandboxes += 1
        try:
            async with self._template.launching:
                await self._start(host)
        except BaseException as error:
            if hasattr(self, "socket"):
                self.socket.close()
            await self.destroy()
            if isinstance(error, OSError):
                raise BackendError(f"cannot start a sandbox: {error}") from error
            raise

    def adopt_project(self, project: str, *, its_python: bool) -> None:
        """Put the project's own programs first. With `its_python`, scripts run on that too."""
        own = [f"{self.workdir}/{part}" for part in (".venv/bin", "node_modules/.bin")]
        self.env = {**self.env, "PATH": ":".join([*own, self.env["PATH"]])}
        is_callers = os.path.dirname(self._programs["python"]) == own[0]
        if its_python and not is_callers and os.path.exists(f"{project}/.venv/bin/python"):
            self._programs["python"] = f"{own[0]}/python"
            self._warm = False

    async def _start(self, host: HostFolders) -> None:
        template = self._template
        sources = await self._sources(host)
        plan = make_plan(template, self._shape, host, list(sources))
        self.socket, theirs = map(closed_on_fork, socket.socketpair())
        with theirs:
            for end in (self.socket, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            template.fork(theirs)
        trees = await template.open_trees([*sources.values()], []) if sources else []
        try:
            self.socket.settimeout(_START_TIMEOUT)
            messages.send(self.socket, plan, trees)
        except ConnectionError:
            raise EOFError from None
        finally:
            for tree in trees:
                os.close(tree)
        if template.cgroups:
            # The process that stands by for the next command is not the code's.
            processes = self.limits.processes and self.limits.processes + (not self.single_use)
            self.meter = self._new_cgroup(self.limits.memory, processes, nested=not self.single_use)
        answer, descriptors = await receive(self.socket, _START_TIMEOUT)
        if "error" in answer:
            raise _setup_error(answer, [folder.inside for folder in host.shown])
        if not descriptors:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._guest = Descriptor(descriptors[0])

    async def _sources(self, host: HostFolders) -> dict[str, dict[str, Any]]:
        sources = {
            folder.inside: {"path": folder.host, "writable": folder.writable, "as_owner": True}
            for folder in host.shown
        }
        own = {self.workdir: self._lease.files} if self._lease else {}
        if self._lease or not self._shape.fits_in_memory:
            self._scratch = f"{await self._template.scratch_folder()}/{os.urandom(8).hex()}"
            os.mkdir(self._scratch)
            own[DISK_PLACE] = self._scratch
        for place, path in own.items():
            if is_host_root():  # not every file system can map ids, and these folders are ours
                os.chown(path, _NOBODY, _NOBODY)
            sources[place] = {"path": path, "writable": True, "as_owner": False}
        return sources

    def _new_cgroup(self, memory: int | None, processes: int | None, *, nested: bool) -> Cgroup:
        assert self._template.cgroups
        return self._template.cgroups.create(
            memory=memory, cpus=self.limits.cpus, processes=processes, nested=nested
        )

    def new_meter(self, allowance: Allowance | None) -> Meter | None:
        if self.meter is None:
            return None
        if allowance:
            self._separate.append(self._new_cgroup(*allowance, nested=False))
            return self._separate[-1]
        return self.meter if self.single_use else self.meter.child()

    def release(self, meter: Meter) -> None:
        if isinstance(meter, Cgroup) and meter is not self.meter:
            if meter in self._separate:
                self._separate.remove(meter)
                meter.kill()  # nothing may go on living outside the sandbox's limits
            self._lingering.append(meter)
            reactor.loop().call_soon(self._remove_emptied)

    def _remove_emptied(self) -> None:
        self._lingering = [cgroup for cgroup in self._lingering if not cgroup.remove()]

    def locate(self, program: str) -> str:
        if program in self._programs:
            return self._programs[program]
        raise BackendUnavailableError(
            f"{quote(program)} is not on the PATH of the process that calls hutch; install it"
        )

    def starts_warm(self, env: Mapping[str, str]) -> bool:
        return self._warm and self._template.recipe.starts_warm(env)

    async def destroy(self) -> None:
        try:
            if self._guest:
                await self._await_exit(self._guest)
            for cgroup in (*self._lingering, *self._separate, *filter(None, [self.meter])):
                cgroup.remove()
            if self._scratch:
                reactor.background(reactor.in_thread(claims.remove_tree, self._scratch))
        finally:
            self._template.sandboxes -= 1
            if self._lease:
                self._lease.release()

    async def _await_exit(self, guest: Descriptor) -> None:
        """A guest is reported dead only once its whole namespace is empty."""
        if self.meter and not self.single_use:
            self.meter.kill()  # also lifts the CPU quota, which would slow their dying
        if not await reactor.readable(guest.fileno(), _TIME_TO_EXIT):
            from hutch._guest import libc  # ctypes is slow to import, and this is rare

            with contextlib.suppress(ProcessLookupError):
                libc.pidfd_send_signal(guest.fileno(), signal.SIGKILL)
            await reactor.readable(guest.fileno(), _START_TIMEOUT)
        guest.close()


def _setup_error(answer: dict[str, Any], shown: list[str]) -> Exception:
    path, reason = answer["path"], answer["error"]
    if path in shown and answer["errno"] in _MISPLACED:
        return PolicyError(
            f"nothing can be shown at {quote(path)} ({reason}); choose another place for it"
        )
    return BackendError(
        f"cannot confine a sandbox: {reason}" + (f" at {quote(path)}" if path else "")
    )
