"""Inspect's sandbox named "hutch": `Task(..., sandbox="hutch")`."""

import errno
import os
import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal, overload

from hutch._model.error_text import quote
from hutch._model.errors import BackendError, PolicyError, SandboxClosedError
from hutch._model.policy import limits_of
from hutch._model.result import Result
from hutch._model.sizes import format_size
from hutch._sandbox.sandbox import AsyncSandbox
from hutch.integrations._exit_notes import CANNOT_RUN, limit_note, on_own_lines, raise_if_lost
from hutch.integrations._extras import needs

with needs("inspect", "inspect-ai>=0.3.298"):
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )
    from pydantic import BaseModel

__all__ = ["HutchConfig", "HutchEnvironment"]


class HutchConfig(BaseModel, frozen=True, extra="forbid"):
    """For `SandboxEnvironmentSpec("hutch", config)`. Inspect writes it into its logs.

    Attributes:
        policy: A preset's name, or the path of a policy file.
        backend, image: As for `hutch.Sandbox`.
    """

    policy: str | None = None
    backend: str | None = None
    image: str | None = None


@sandboxenv(name="hutch")
class HutchEnvironment(SandboxEnvironment):
    """One sample's sandbox, which is `box`."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box
        self._files = box.files.under("/")

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if isinstance(config, str | None):
            config = HutchConfig(policy=config)
        if not isinstance(config, HutchConfig):
            raise PolicyError(
                f"hutch cannot use a {type(config).__name__}; give a policy file or a HutchConfig"
            )
        box = AsyncSandbox(policy=config.policy, backend=config.backend, image=config.image)
        await box.start()
        return {"default": cls(box)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).box.close()

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return HutchConfig(**config)

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        inspect_limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        most = min(inspect_limit, limits_of(self.box.policy).max_output or inspect_limit)
        async with self._as_user(user):
            try:
                result = await self.box.exec(
                    cmd, stdin=input, cwd=cwd, env=env, timeout=timeout, max_output=most
                )
            except PolicyError as error:  # such as a NUL from the model, which must not end an eval
                return ExecResult(False, CANNOT_RUN, "", f"hutch: {error}\n")
            raise_if_lost(result)
            if await self._was_forbidden(cmd[0], cwd, result):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        if result.timed_out:
            output = on_own_lines(result.stdout, result.stderr)
            raise SandboxTimeoutError(limit_note(result).strip(), output or None, reason="command")
        stderr = on_own_lines(result.stderr, limit_note(result))
        return ExecResult(result.ok, result.exit_code, result.stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        async with self._as_user(user):
            await self._files.write(posixpath.join(self.box.workdir, file), contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        inspect_limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        most = min(inspect_limit, limits_of(self.box.policy).max_file or inspect_limit)
        content = bytearray()
        async with self._as_user(user):
            async for piece in self._files.iter_bytes(posixpath.join(self.box.workdir, file)):
                content += piece
                if len(content) > most:
                    named = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                    limit = named if most == inspect_limit else format_size(most)
                    raise OutputLimitExceededError(limit, None)
        return content.decode() if text else bytes(content)

    @asynccontextmanager
    async def _as_user(self, user: str | None) -> AsyncIterator[None]:
        """Refuses any user but the sandbox's own, and reports a broken sandbox in Inspect's way."""
        try:
            await self.box.start()
            if user is not None:
                identity = await self.box.exec("id -u; id -un")
                raise_if_lost(identity)
                if user not in identity.stdout.split():
                    raise SandboxUserUnsupportedError(
                        f"a hutch sandbox has one user, and it is not {quote(user)}; omit user="
                    )
            yield
        except (BackendError, SandboxClosedError) as error:
            raise SandboxUnavailableError(str(error)) from error

    async def _was_forbidden(self, program: str, cwd: str | None, result: Result) -> bool:
        """The exit code alone is no evidence: a program that did run can choose it."""
        if result.exit_code != CANNOT_RUN or "/" not in program:
            return False
        test = ["sh", "-c", '[ -e "$1" ] && ! { [ -f "$1" ] && [ -x "$1" ]; }', "sh", program]
        return (await self.box.exec(test, cwd=cwd)).ok
