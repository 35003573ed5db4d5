"""One bash process: starting it, putting questions to it, and bringing it back to its prompt."""

import asyncio
import contextlib
import itertools
import posixpath
import re
from collections.abc import Awaitable, Callable

from hutch._backends import patience, reactor
from hutch._backends.interface import Connection, Process
from hutch._model import signals
from hutch._model.deadlines import Deadline
from hutch._model.errors import BackendError
from hutch._model.operations import Command, Exit, Output
from hutch._model.policy import Policy
from hutch._model.result import Status
from hutch._model.spelling import quote
from hutch._sandbox import shell_script
from hutch._sandbox.gauge import Gauge
from hutch._sandbox.lines import Lines

_ANSWER = re.compile(rb"(started|idle) (\d{1,18})(?: (\d{1,3})| (m?))")
_LONGEST_ANSWER = 64
_ASK_AGAIN = 0.25
_TIME_TO_END = 10.0


class Bash:
    """All that it says is the code's word. At worst that spoils the code's own result."""

    def __init__(
        self,
        process: Process,
        script: shell_script.Script,
        on_output: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self.process = process
        self.started = False
        """Whether the latest command has begun."""
        self.status: int | None = None
        """The answer to the latest question."""
        self.is_restarting = False
        """The latest command is over, and bash is carrying its state into a new bash."""
        self._script = script
        self._on_output = on_output
        self._numbers = itertools.count(1)
        self._number = 0
        self._has_job_control = self._has_spoken = False
        self._outdated: str | None = None
        self._additions: list[tuple[str, str, str]] = []
        self._news = asyncio.Event()
        self._sending = asyncio.Lock()
        self._restoring: asyncio.Task[None] | None = None
        self.exit = reactor.background(self._listen())
        self.exit.add_done_callback(lambda _: self._news.set())
        self.gauge = Gauge(process, self.exit)

    @classmethod
    async def start(
        cls,
        connection: Connection,
        policy: Policy,
        size: tuple[int, int],
        on_output: Callable[[bytes], Awaitable[None]],
    ) -> "Bash":
        program = connection.shell
        if posixpath.basename(program) != "bash":
            raise BackendError("shell() needs bash in the sandbox; install it there, or use exec()")
        script = shell_script.Script(policy._limits.open_files)
        argv = (program, "-c", script.launch, "bash")
        env = {**shell_script.ENVIRONMENT, **policy.env}
        command = Command(argv, connection.workdir, env, stdin=True, terminal=size, side=True)
        bash = cls(await connection.start(command), script, on_output)
        bash.process.mark()
        await bash._send(b"\n" + script.setup)
        return bash

    async def submit(
        self,
        command: str,
        stdin: str | None,
        additions: list[tuple[str, str, str]],
        deadline: Deadline,
        stop: Callable[[Status], object],
    ) -> None:
        """Start a command, which has ended when `status` is set. `additions` are the packages'."""
        self._new_question()
        begins, ends = f"started {self._number} ", f"idle {self._number} "
        self.gauge.set_deadline(deadline._replace(begins=begins, ends=ends), stop)
        line = shell_script.command_line(self._number, command, stdin)
        if additions != self._additions:
            line, self._additions = shell_script.additions(additions) + line, additions
        # Twice, because an interrupt that comes just too late costs bash a line.
        await self._send(line + shell_script.question(self._number) * 2)

    async def ask_again(self) -> None:
        await self._send(shell_script.question(self._number))

    async def until(self, condition: Callable[[], object]) -> None:
        """Also returns once bash has ended."""
        while not condition() and not self.exit.done():
            self._news.clear()
            await self._news.wait()

    async def until_idle(self) -> None:
        await self.until(lambda: self.status is not None)

    async def get_ready(self, seconds: float) -> bool:
        """Put the terminal in order for a command. False if bash has ended, or had to be."""
        self._new_question()
        self.process.mark()
        if await self._insist(seconds, lambda: self.process.signal(signals.SIGCONT)):
            return True
        await self.retire()
        if self._outdated:
            raise BackendError(
                f"shell() needs bash 4.2 or later, and the sandbox has {quote(self._outdated)}; "
                "put a newer one first on PATH (on macOS, `brew install bash`), or use exec()"
            )
        return False

    async def abort(self, seconds: float) -> None:
        """End the command and all that it started. If bash will not give it up, end bash."""
        # Without job control, as on gVisor, a SIGINT that comes just as bash begins to wait for a
        # child makes it spin for ever in its own handler. There the first try goes without.
        tries = itertools.chain([self._has_job_control], itertools.repeat(True))
        if not await self._insist(seconds, lambda: self._interrupt(with_sigint=next(tries))):
            await self.retire()
        self.process.kill_unmarked()

    async def retire(self) -> None:
        """End bash and its latest command, but not the jobs of earlier ones."""
        self.process.signal(signals.SIGSTOP)  # once it has gone, its children cannot be told apart
        self.process.kill_unmarked()
        self.process.signal(signals.SIGKILL)
        if not await reactor.within(_TIME_TO_END, self.exit):
            await self.kill()  # which the backend holds its guest to, unlike a signal

    async def kill(self) -> None:
        self.process.kill()
        await reactor.within(None, self.exit)

    def _interrupt(self, *, with_sigint: bool) -> None:
        if self.is_restarting:
            self.process.signal(signals.SIGCONT)
            return
        # Bash first, or it would go on to the next line when its child dies.
        self.process.signal(shell_script.ABORT)
        if with_sigint:
            self.process.signal(signals.SIGINT)
        self.process.signal(signals.SIGCONT)
        self.process.kill_unmarked()

    async def _insist(self, seconds: float, nudge: Callable[[], object]) -> bool:
        with contextlib.suppress(TimeoutError):
            async with patience.timeout(seconds):
                while self.status is None and not self.exit.done():
                    nudge()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_ASK_AGAIN):
                            await self.ask_again()
                            await self.until_idle()
        return self.status is not None

    def _new_question(self) -> None:
        self._number, self.started, self.status = next(self._numbers), False, None
        self.is_restarting = False

    async def _send(self, lines: bytes) -> None:
        async with self._sending:
            await self.process.write(lines, "side")

    async def _listen(self) -> Exit:
        lines = Lines(_LONGEST_ANSWER)
        while isinstance(item := await self.process.read(), Output):
            if item.stream == "side":
                await lines.feed(item.data, self._hear)
            else:
                await self._on_output(item.data)
        return item

    def _hear(self, line: bytearray) -> None:
        is_first, self._has_spoken = not self._has_spoken, True
        if is_first and line.startswith(b"outdated "):  # later, it could be the code's word
            self._outdated = line.split()[-1].decode(errors="replace")
        elif line == b"restarting":
            self.is_restarting = True
            if self._restoring is None or self._restoring.done():
                self._restoring = reactor.background(self._restore())
        elif (answer := _ANSWER.fullmatch(line)) and int(answer[2]) == self._number:
            if answer[1] == b"started":
                self.started, self._has_job_control = True, bool(answer[4])
            elif self.status is None:
                self.status = int(answer[3] or 0) % 256
            self._news.set()

    async def _restore(self) -> None:
        await self._send(self._script.restart + shell_script.question(self._number))
