"""The caller's side of a running template and its broker."""

import asyncio
import contextlib
import os
import signal
import socket
from typing import TYPE_CHECKING, Any

from hutch._backends import reactor, shortages
from hutch._backends.forks import Descriptor
from hutch._backends.warm import helpers
from hutch._backends.warm.recipe import Recipe
from hutch._backends.warm.transport import receive, send
from hutch._linux import claims, messages
from hutch._model.errors import BackendError, BackendUnavailableError, PolicyError
from hutch._model.spelling import quote

if TYPE_CHECKING:
    from hutch._backends.warm.launch import ForkedLaunch

_START_TIMEOUT = 300  # a large preload on a cold disk
_ANSWER_TIMEOUT = 60
_REST = 0.02
_MOST_SAID = 65536
_LAUNCHES_AT_ONCE = 16  # few enough that only a stalled template's socket fills


class Template:
    def __init__(self, recipe: Recipe, started: helpers.Helpers) -> None:
        self.recipe = recipe
        self.settings = started.start.settings
        self.env: dict[str, str] = started.start.broker["env"]
        self.cgroups, self.why_no_cgroups = started.cgroups, started.why_no_cgroups
        self.alive = True
        self._stalled = False
        self.sandboxes: set[ForkedLaunch] = set()
        self.launching = asyncio.Semaphore(_LAUNCHES_AT_ONCE)
        self._helpers = started
        self._said = b""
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
        for sock in (template._helpers.template, template._helpers.broker):
            sock.setblocking(False)
        loop = asyncio.get_running_loop()
        loop.add_reader(template._helpers.template.fileno(), template.close)
        loop.add_reader(template._helpers.stderr.fileno(), template._hear_broker)
        return template

    @property
    def usable(self) -> bool:
        return self.alive and not self._stalled

    def give_up(self) -> None:
        """It does not answer, so another takes its place. Its sandboxes run on."""
        if self.usable:
            reactor.log.warning("hutch's helper process does not answer, and is replaced")
        self._stalled = True

    def forget(self, sandbox: "ForkedLaunch") -> None:
        self.sandboxes.discard(sandbox)
        if self._stalled and not self.sandboxes:
            self.close()

    def _hear_broker(self) -> None:
        """By now only the broker holds this pipe. Its claims go with it, so the sandboxes must."""
        if said := os.read(self._helpers.stderr.fileno(), _MOST_SAID):
            reactor.log.warning("hutch's helper process failed: %r", said.decode(errors="replace"))
        else:
            self.close()

    def _hear_start(self) -> None:
        """What Python says as it starts is no failure, and must not fill the pipe."""
        with contextlib.suppress(BlockingIOError):
            while said := os.read(self._helpers.stderr.fileno(), _MOST_SAID):
                self._said = (self._said + said)[-_MOST_SAID:]
            asyncio.get_running_loop().remove_reader(self._helpers.stderr.fileno())

    async def _first_answer(self) -> dict[str, Any]:
        started, loop = self._helpers, asyncio.get_running_loop()
        os.set_blocking(started.stderr.fileno(), False)
        loop.add_reader(started.stderr.fileno(), self._hear_start)
        try:
            if not started.greeted:
                await receive(started.broker, _ANSWER_TIMEOUT)
            return (await receive(started.template, _START_TIMEOUT))[0]
        except EOFError:
            if await _died_of(started.pid) == signal.SIGSYS:  # as under SystemCallFilter=
                failure = "a seccomp filter kills hutch's helper process"
                raise BackendUnavailableError(self.recipe.explain(failure)) from None
            raise
        finally:
            self._hear_start()
            loop.remove_reader(started.stderr.fileno())

    async def _await_ready(self) -> None:
        try:
            answer = await self._first_answer()
        except EOFError:
            last = self._said.decode(errors="replace").strip().rpartition("\n")[2]
            why = quote(last) if last else "it was killed; try again"
            raise BackendError(f"hutch's helper process ended as it started: {why}") from None
        if self._said:
            reactor.log.debug("Python said as it started: %r", self._said.decode(errors="replace"))
        if "preload" in answer:
            raise PolicyError(
                f"preload failed with {quote(answer['preload'])}; "
                f"check the name, and install it for {self.recipe.programs.python.executable}"
            )
        if (number := answer.get("errno")) in shortages.PASSING:
            raise OSError(number, os.strerror(number))
        if "unavailable" in answer:
            raise BackendUnavailableError(self.recipe.explain(answer["unavailable"]))
        if reason := answer["cold"]:
            reactor.log.info("every run starts an interpreter of its own: %s", reason)

    def fork(self, channel: socket.socket) -> None:
        """Have a guest forked that listens on `channel`."""
        if not self.usable:
            raise EOFError
        try:
            messages.send(self._helpers.template, {}, [channel.fileno()])
        except BlockingIOError:
            self.give_up()
            raise EOFError from None
        except OSError:
            self.close()
            raise EOFError from None

    async def ask_broker(
        self, request: dict[str, Any], lent: Descriptor | None = None
    ) -> list[int]:
        """Returns the descriptors that it opened. Raises `EOFError` if it has gone."""
        # Cancelled halfway, it would leave the broker's answer for the next to ask.
        asking = reactor.background(self._ask_broker(request, lent))
        try:
            await reactor.within(None, asking)
        except asyncio.CancelledError:
            asking.add_done_callback(_close_answer)
            raise
        return asking.result()

    async def _ask_broker(self, request: dict[str, Any], lent: Descriptor | None) -> list[int]:
        async with self._broker_turn:
            if lent and lent.fileno() < 0:  # closed while it waited its turn
                raise EOFError
            try:
                descriptors = [lent.fileno()] if lent else []
                await send(self._helpers.broker, request, descriptors, _ANSWER_TIMEOUT)
                answer, trees = await receive(self._helpers.broker, _ANSWER_TIMEOUT)
            except (OSError, EOFError, BackendError) as error:
                if isinstance(error, BackendError):
                    self.give_up()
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
        return await asyncio.shield(reactor.background(self._claim_scratch()))

    async def _claim_scratch(self) -> str:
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


async def _died_of(pid: int) -> int | None:
    """The signal that ended a child which is about to end. It is left to be reaped."""
    waiting = reactor.in_thread(os.waitid, os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(TimeoutError, ChildProcessError):  # the caller may reap it itself
        ending = await asyncio.wait_for(waiting, 1)
        if ending and ending.si_code != os.CLD_EXITED:
            return ending.si_status
    return None


def _close_answer(asking: asyncio.Task[list[int]]) -> None:
    for fd in () if asking.exception() else asking.result():
        os.close(fd)
