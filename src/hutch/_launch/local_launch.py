"""What forked and spawned launchers have in common."""

import socket
from collections.abc import Mapping

from hutch._client.connection import GuestConnection
from hutch._launch.cgroups.metered import MeteredLaunch
from hutch._launch.programs.environment import ProgramEnvironment
from hutch._launch.sandbox_key import SandboxKey
from hutch._launch.template_key import TemplateKey
from hutch._runtime.process_state import closed_on_fork

_SOCKET_BUFFER = 2**20


class LocalLaunch(MeteredLaunch):
    passes_descriptors = True

    def __init__(self, key: SandboxKey) -> None:
        super().__init__()
        self._sandbox_key = key
        self.workdir, self.limits, self.single_use = key.workdir, key.limits, key.single_use

    async def start(self) -> None:
        """If it fails or is cancelled, it leaves nothing."""
        raise NotImplementedError

    async def open(self) -> GuestConnection:
        await self.start()
        return GuestConnection(self)

    def _set_environment(self, key: TemplateKey, env: dict[str, str]) -> None:
        self._template_key, self.named_python = key, key.named_python
        self._environment = ProgramEnvironment(key.programs, env)
        self.env, self.shell = env, self._environment.shell

    def _open_channel(self) -> socket.socket:
        """Returns the guest's end."""
        self.socket, theirs = map(closed_on_fork, socket.socketpair())
        self.socket.setblocking(False)
        for end in (self.socket, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        return theirs

    def locate(self, program: str) -> str:
        return self._environment.locate(program)

    def starts_warm(self, env: Mapping[str, str]) -> bool:
        is_forkable = self._sandbox_key.warm and not self._environment.venv_project
        return is_forkable and self._template_key.starts_warm(env)
