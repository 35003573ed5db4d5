"""A backend for LangChain's Deep Agents: `create_deep_agent(backend=HutchSandbox(box))`."""

from hutch._model.errors import FileTooLargeError, PathError, PolicyError
from hutch._model.result import Result
from hutch._sandbox.sandbox import AsyncSandbox, Sandbox
from hutch.integrations._exit_notes import allowed_timeout, limit_note, on_own_lines, raise_if_lost
from hutch.integrations._extras import needs

with needs("deepagents", "deepagents>=0.7.32"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

__all__ = ["HutchSandbox"]

_FILE_ERRORS = (OSError, FileTooLargeError, PathError, PolicyError)
_ERROR_NAMES: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    PathError: "invalid_path",
    PolicyError: "invalid_path",
}


class HutchSandbox(BaseSandbox):
    """Starts `box`, and serves both `invoke` and `ainvoke` from it. Closing it is up to you."""

    def __init__(self, box: Sandbox | AsyncSandbox) -> None:
        if not isinstance(box, Sandbox | AsyncSandbox):
            raise PolicyError(f"HutchSandbox needs a hutch.Sandbox, not {type(box).__name__}")
        self._box = Sandbox._over(box._core, box)
        self._async_box = AsyncSandbox._over(box._core, box)
        self._files = self._box.files.under("/")
        # Now: during a tool call, Deep Agents would report a PolicyError as bad arguments.
        self._box.start()

    @property
    def id(self) -> str:
        return self._box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = allowed_timeout(timeout, self._box.policy)
        return _response(self._box.exec(command, timeout=seconds))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Unlike the inherited method, this stops the command when its task is cancelled."""
        seconds = allowed_timeout(timeout, self._box.policy)
        return _response(await self._async_box.exec(command, timeout=seconds))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._files.write(_absolute(path), content)
        except _FILE_ERRORS as error:
            return FileUploadResponse(path, _name(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self._files.read_bytes(_absolute(path)))
        except _FILE_ERRORS as error:
            return FileDownloadResponse(path, error=_name(error))


def _response(result: Result) -> ExecuteResponse:
    raise_if_lost(result)
    output = on_own_lines(result.stdout, result.stderr, limit_note(result))
    return ExecuteResponse(output, result.exit_code, result.truncated)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise PathError("Deep Agents takes only absolute paths")
    return path


def _name(error: Exception) -> str:
    return _ERROR_NAMES.get(type(error), str(error))
