"""The caller's side of a running template and its broker."""

import asyncio
import contextlib
import os
import socket
from typing import TYPE_CHECKING, Any

from hutch._backends import reactor, shortages
from hutch._backends.forks import Descriptor
from hutch._backends.warm import helpers
from hutch._backends.warm.recipe import Recipe
from hutch._linux import claims, messages
from hutch._model.errors import BackendError, BackendUnavailableError, PolicyError
from hutch._model.spelling import quote

if TYPE_CHECKING:
    from hutch._backends.warm.launch import ForkedLaunch

_START_TIMEOUT = 300  # a large preload on a cold disk
_ANSWER_TIMEOUT = 60
_REST = 0.02
_LAUNCHES_AT_ONCE = 16  # few enough that the template's socket never fills


class Template:
    def __init__(self, recipe: Recipe, started: helpers.Helpers) -> None:
        self.recipe = recipe
        self.settings = started.start.settings
        self.env: dict[str, str] = started.start.broker["env"]
        self.cgroups = started.cgroups
        self.alive = True
        self.sandboxes: set[ForkedLaunch] = set()
        self.launching = asyncio.Semaphore(_LAUNCHES_AT_ONCE)
        self._helpers = started
        self._broker_turn = asyncio.Lock()
        self._scratch: tuple[str, Descriptor] | None = None

    @classmethod
    async def start(cls, recipe: Recipe) -> "Template":
        try:
            template = cls(recipe, await reactor.in_thread(helpers.start, recipe))
            try:
                await template._await_ready()
            except BaseException:
                template.close()
                raise
        except OSError as error:
            raise shortages.cannot("start hutch's helper process", error) from error
        loop = asyncio.get_running_loop()
        loop.add_reader(template._helpers.template.fileno(), template.close)
        loop.add_reader(template._helpers.stderr.fileno(), template._hear_broker)
        return template

    def _hear_broker(self) -> None:
        """By now only the broker holds this pipe. Its claims go with it, so the sandboxes must."""
        if not os.read(self._helpers.stderr.fileno(), 65536):
            self.close()

    async def _await_ready(self) -> None:
        started = self._helpers
        try:
            if not started.greeted:
                await receive(started.broker, _ANSWER_TIMEOUT)
            answer, _ = await receive(started.template, _START_TIMEOUT)
        except EOFError:
            await reactor.readable(started.stderr.fileno(), 1)
            os.set_blocking(started.stderr.fileno(), False)
            said = b""
            with contextlib.suppress(BlockingIOError):
                said = os.read(started.stderr.fileno(), 65536)
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            why = quote(last) if last else "it was killed; try again"
            raise BackendError(f"hutch's helper process ended as it started: {why}") from None
        if "preload" in answer:
            raise PolicyError(
                f"preload failed with {quote(answer['preload'])}; "
                f"check the name, and install it for {self.recipe.programs.python.executable}"
            )
        if (number := answer.get("errno")) in shortages.PASSING:
            raise OSError(number, os.strerror(number))
        if "unavailable" in answer:
            raise BackendUnavailableError(self.recipe.explain(answer["unavailable"]))

    def fork(self, channel: socket.socket) -> None:
        """Have a guest forked that listens on `channel`."""
        try:
            messages.send(self._helpers.template, {}, [channel.fileno()])
        except OSError:
            self.close()
            raise EOFError from None

    async def ask_broker(
        self, request: dict[str, Any], lent: Descriptor | None = None
    ) -> list[int]:
        """Returns the descriptors that it opened. Raises `EOFError` if it has gone."""
        async with self._broker_turn:
            if lent and lent.fileno() < 0:  # closed while it waited its turn
                raise EOFError
            try:
                messages.send(self._helpers.broker, request, [lent.fileno()] if lent else [])
                answer, trees = await receive(self._helpers.broker, _ANSWER_TIMEOUT)
            except (OSError, EOFError, BackendError):
                self.close()
                raise EOFError from None
        if "error" in answer:
            raise PolicyError(
                f"cannot show {quote(answer['path'])} in a sandbox: {answer['error']}"
            )
        return trees

    async def scratch_folder(self) -> str:
        """Where this template's sandboxes keep what is not in memory."""
        if self._helpers.folder:
            return self._helpers.folder
        from hutch._backends import storage

        def claim() -> tuple[str, Descriptor]:
            parent = storage.folder("scratch")
            claims.sweep(parent, claims.remove_tree)
            path, lock = claims.claim(parent)
            return path, Descriptor(lock)

        async with self._broker_turn:
            fresh = self._scratch is None or not os.path.isdir(self._scratch[0])
            if fresh or self._scratch is None:
                self._scratch = await reactor.in_thread(claim)
        if fresh:
            await self.ask_broker({"folders": [self._scratch[0]]})  # to remove when it ends
        return self._scratch[0]

    def close(self) -> None:
        if self.alive:
            self.alive = False
            for watched in (self._helpers.template, self._helpers.stderr):
                asyncio.get_running_loop().remove_reader(watched.fileno())
            for sandbox in self.sandboxes:
                sandbox.cut_off()
            reactor.background(self._wind_up())

    async def _wind_up(self) -> None:
        with contextlib.suppress(OSError):
            self._helpers.broker.shutdown(socket.SHUT_RDWR)
        async with self._broker_turn:
            self._helpers.close()
        with contextlib.suppress(ChildProcessError):  # the caller may reap its children itself
            await reactor.in_thread(os.waitpid, self._helpers.pid, 0)
        while self.sandboxes:
            await asyncio.sleep(_REST)
        if self._scratch:
            self._scratch[1].close()
        await reactor.in_thread(self._sweep)

    def _sweep(self) -> None:
        """What a broker that was killed has left."""
        for cgroup in self.cgroups.paths if self.cgroups else ():
            claims.sweep(os.path.dirname(cgroup), claims.remove_cgroups)
        if folder := self._scratch[0] if self._scratch else self._helpers.folder:
            claims.sweep(os.path.dirname(folder), claims.remove_tree)


async def receive(sock: socket.SocketType, timeout: float) -> tuple[dict[str, Any], list[int]]:
    if not await reactor.readable(sock.fileno(), timeout):
        raise BackendError(f"hutch's helper process gave no answer in {timeout} s; try again")
    return messages.receive(sock)
