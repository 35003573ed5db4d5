"""For the OpenAI Agents SDK: a client for `SandboxAgent`, and function tools for any agent."""

import io
import posixpath
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Literal, Unpack, cast

from hutch._model.error_text import quote
from hutch._model.errors import (
    BackendError,
    FileTooLargeError,
    HutchError,
    PolicyError,
    SandboxClosedError,
)
from hutch._model.limits import UNLIMITED
from hutch._model.policy import limits_of
from hutch._model.result import Result
from hutch._sandbox.options import SandboxOptions
from hutch._sandbox.sandbox import AsyncSandbox
from hutch.integrations._exit_notes import (
    CANNOT_RUN,
    allowed_timeout,
    limit_note,
    on_own_lines,
    raise_if_lost,
)
from hutch.integrations._extras import needs
from hutch.tools import Tool

with needs("openai-agents", "openai-agents>=0.28,<0.29"):
    from agents import FunctionTool, ToolOutputImage, ToolOutputText
    from agents.sandbox import errors
    from agents.sandbox.manifest import Manifest
    from agents.sandbox.session import (
        BaseSandboxClient,
        BaseSandboxSession,
        SandboxSession,
        SandboxSessionState,
    )
    from agents.sandbox.session.tar_workspace import shell_tar_exclude_args
    from agents.sandbox.session.workspace_payloads import coerce_write_payload
    from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
    from agents.sandbox.types import ExecResult, User

__all__ = ["HutchSandboxClient", "function_tools"]


def function_tools(tools: Iterable[Tool]) -> list[FunctionTool]:
    """Turn what `hutch.tools.create` returns into an agent's `tools`. Plots return as images."""
    return [_function_tool(tool) for tool in tools]


def _function_tool(tool: Tool) -> FunctionTool:
    async def invoke(_: object, arguments: str) -> object:
        answer = await tool.acall(arguments)
        if answer.result:
            raise_if_lost(answer.result)
        urls = [f"data:{image.mime};base64,{image.base64}" for image in answer.images]
        images = [ToolOutputImage(image_url=url) for url in urls]
        return [ToolOutputText(text=answer.text), *images] if images else answer.text

    # A strict schema allows no optional parameters.
    schema = tool.input_schema
    return FunctionTool(tool.name, tool.description, schema, invoke, strict_json_schema=False)


class _State(SandboxSessionState):
    """It holds no policy: a stored state must not be able to loosen the client's."""

    type: Literal["hutch"] = "hutch"
    version: Literal[1] = 1
    workdir: str
    """The root that was asked for. The manifest's becomes the one that the backend gave."""


class HutchSandboxClient(BaseSandboxClient[None]):
    """For `SandboxRunConfig(client=...)`. Each session is a `hutch.Sandbox` with these keywords."""

    backend_id = "hutch"
    supports_default_options = True

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        for name in ("workdir", "project", "workspace"):
            if options.get(name) is not None:
                raise PolicyError(f"the agent's Manifest decides the workspace; leave out {name}=")
        self._policy = AsyncSandbox(**options).policy  # which checks them, and starts nothing
        self._options = options

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            raise PolicyError("hutch takes no options=; give keywords to HutchSandboxClient")
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        session_id = uuid.uuid4()
        state = _State(
            session_id=session_id,
            manifest=manifest,
            workdir=manifest.root,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """A new sandbox, which gets the files of the state's snapshot when it starts."""
        if not isinstance(state, _State):
            raise PolicyError(f"this state is from {quote(state.type)}; resume it with that client")
        state.assert_path_grants_rebound()
        self._check(state)
        return self._wrap_session(_Session(state, self._options))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session._inner.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)

    def _check(self, state: _State) -> None:
        _refuse_user(state.manifest.users or state.manifest.groups)
        if any(grant.host_path for grant in state.manifest.extra_path_grants):
            raise PolicyError("a Manifest cannot mount host paths; give the client read= or write=")
        root = Path(posixpath.normpath(state.workdir))
        for mounted in map(Path, self._policy.write):
            if mounted.is_relative_to(root) or root.is_relative_to(mounted):
                raise PolicyError(
                    f"restoring a snapshot would empty the host folder at {quote(str(mounted))}; "
                    "mount it outside the Manifest's root"
                )


class _Session(BaseSandboxSession):
    state: _State

    def __init__(self, state: _State, options: SandboxOptions) -> None:
        self.state = state
        self._options = options
        self._started: AsyncSandbox | None = None

    @property
    def _box(self) -> AsyncSandbox:
        if self._started is None:
            raise SandboxClosedError("this session is not running; use it within `async with`")
        return self._started

    async def _ensure_backend_started(self) -> None:
        manifest = self.state.manifest
        if self._started is None:  # one that was lost is not replaced: its files would be missed
            options = self._options.copy()
            options["env"] = {**(options.get("env") or {}), **await manifest.environment.resolve()}
            options["workdir"] = self.state.workdir
            self._started = AsyncSandbox(**options)
        await self._box.start()
        if manifest.root != self._box.workdir:
            self.state.manifest = manifest.model_copy(update={"root": self._box.workdir})

    async def _shutdown_backend(self) -> None:
        box, self._started = self._started, None
        if box:
            await box.close()

    async def _after_start_failed(self) -> None:
        if self._started and not self._started.closed:
            await self._shutdown_backend()

    async def running(self) -> bool:
        return self._started is not None and not self._started.closed

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _refuse_user(user)
        # Not a login shell, whose profile would replace the sandbox's PATH.
        shell = ["sh", "-c"] if shell is True else shell
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        try:
            seconds = allowed_timeout(timeout, self._box.policy)
            result = await self._box.exec(command, timeout=seconds)
            raise_if_lost(result)
        except PolicyError as error:  # such as a NUL from the model, which must not end the run
            return ExecResult(stdout=b"", stderr=f"hutch: {error}\n".encode(), exit_code=CANNOT_RUN)
        except (BackendError, SandboxClosedError) as error:
            raise errors.ExecTransportError(
                command=command, message=str(error), cause=error, retryable=False
            ) from error
        if result.timed_out:
            limit = seconds or limits_of(self._box.policy).timeout
            raise errors.ExecTimeoutError(command=command, timeout_s=limit)
        stderr = result.stderr_bytes
        if note := limit_note(result):
            stderr = on_own_lines(result.stderr, note).encode()
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _refuse_user(user)
        inside = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self._box.files.under("/").read_bytes(inside))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (OSError, FileTooLargeError) as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _refuse_user(user)
        inside = await self._validate_path_access(path, for_write=True)
        try:
            await self._box.files.under("/").write(inside, _stream(path, data))
        except OSError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False  # it serves to reuse a workspace, and none outlasts its session

    async def persist_workspace(self) -> io.IOBase:
        skipped = " ".join(shell_tar_exclude_args(self._persist_workspace_skip_relpaths()))
        most = limits_of(self._box.policy).max_file or UNLIMITED
        packed = await self._box.exec(
            f"tar -cf - {skipped} .", max_output=most, on_output_limit="kill"
        )
        raise_if_lost(packed)
        was_changing = packed.exit_code == 1 and "changed as we read it" in packed.stderr
        if packed.truncated or not (packed.ok or was_changing):
            too_large = "the workspace is larger than max_file; raise that, or take no snapshot"
            reason = too_large if packed.truncated else _tar_failure(packed)
            raise errors.WorkspaceArchiveReadError(
                path=Path(self._box.workdir), context={"reason": reason}
            ) from HutchError(reason)
        return io.BytesIO(packed.stdout_bytes)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """The archive is unpacked inside, so whatever it holds has only the code's own rights."""
        root = Path(self._box.workdir)
        unpacked = await self._box.exec("tar -xf -", stdin=_stream(root, data))
        raise_if_lost(unpacked)
        if not unpacked.ok:
            raise errors.WorkspaceArchiveWriteError(path=root, message=_tar_failure(unpacked))


def _stream(path: Path, data: io.IOBase) -> IO[bytes]:
    return cast(IO[bytes], coerce_write_payload(path=path, data=data).stream)


def _tar_failure(tar: Result) -> str:
    return limit_note(tar).strip() or f"tar failed: {quote(tar.stderr[-300:])}"


def _refuse_user(user: object) -> None:
    if user:
        raise PolicyError("a hutch sandbox has one user; leave out run_as, users and groups")
