"""`Tool`: one operation, as a model sees it and as a caller calls it."""

import errno
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from hutch._model.error_text import quote, unknown
from hutch._model.errors import FileTooLargeError, PathError, PolicyError
from hutch._runtime import sync_bridge
from hutch._sandbox.facade import Facade
from hutch._sandbox.lifecycle.core import Core
from hutch._tools import arguments
from hutch._tools.arguments import Parameter, RefusedError
from hutch._tools.tool_result import ToolResult, cut, encodable

_ADVICE = {
    errno.ENOENT: "; list_files shows what there is",
    errno.EISDIR: "; name a file",
    errno.ENOSPC: "; remove files that are no longer needed",
}


class ToolDefinition(NamedTuple):
    description: str
    parameters: Sequence[Parameter]
    work: Callable[..., Awaitable[ToolResult]]
    read_only: bool = False


class Tool:
    """One of the tools that `hutch.tools.create` makes.

    Attributes:
        name, description, input_schema: What to tell the model. The last is a JSON schema.
        read_only: Whether it leaves the sandbox as it is.
    """

    def __init__(
        self, name: str, definition: ToolDefinition, box: Facade[Core], max_text: int
    ) -> None:
        self.name = name
        self.description = definition.description
        self.input_schema = arguments.schema(definition.parameters)
        self.read_only = definition.read_only
        self._definition = definition
        self._box = box  # a sandbox closes when nothing refers to it
        self._max_text = max_text

    def call(self, arguments: Mapping[str, Any] | str | None = None) -> ToolResult:
        """Carry out a model's call. `arguments` is a mapping, or the JSON text of one.

        Bad arguments and failing code come back as a result with `is_error`. A sandbox that is
        closed, or that cannot start, raises a `HutchError`.
        """
        return sync_bridge.wait_for(self._handle_call(arguments))

    async def acall(self, arguments: Mapping[str, Any] | str | None = None) -> ToolResult:
        """`call`, to be awaited. Cancelling the task stops the code."""
        return await sync_bridge.await_for(self._handle_call(arguments))

    def to_anthropic(self) -> dict[str, Any]:
        """Return an entry for `tools` in Anthropic's Messages API."""
        return self._described("input_schema")

    def to_openai(self, api: Literal["chat", "responses"] = "chat") -> dict[str, Any]:
        """Return an entry for `tools` in OpenAI's Chat Completions or Responses API."""
        if api == "chat":
            return {"type": "function", "function": self._described("parameters")}
        if api == "responses":  # whose strict mode allows no optional parameters
            return {"type": "function", **self._described("parameters"), "strict": False}
        raise unknown("api", api, ["chat", "responses"])

    def __repr__(self) -> str:
        return f"<hutch.tools.Tool {self.name!r}>"

    def _described(self, schema_key: str) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, schema_key: self.input_schema}

    async def _handle_call(self, sent: object) -> ToolResult:
        # Outside the `try`, so that the caller's error is never reported as the model's.
        await self._box._core.start()
        try:
            answer = await self._attempt(arguments.parse(sent, self._definition.parameters))
        except RefusedError as refusal:
            answer = ToolResult(f"error: {refusal}", is_error=True)
        return replace(answer, text=cut(encodable(answer.text), self._max_text))

    async def _attempt(self, given: dict[str, Any]) -> ToolResult:
        path = quote(given.get("path", "."))
        try:
            return await self._definition.work(**given)
        except PathError:
            workdir = self._box._core.workdir
            raise RefusedError(f"{path} leads out of {workdir}; use a path within it") from None
        except FileTooLargeError:
            raise RefusedError(f"{path} is too large for this tool; use code for it") from None
        except PolicyError as error:
            raise RefusedError(str(error)) from None
        except OSError as error:
            advice = _ADVICE.get(error.errno or 0, "")
            raise RefusedError(f"{path}: {error.strerror or error}{advice}") from None
