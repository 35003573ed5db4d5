"""hutch's tools as an MCP server, whatever the transport."""

from collections.abc import Callable, Mapping
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

import hutch
from hutch import tools
from hutch._model.error_text import unknown
from hutch._model.errors import HutchError
from hutch._sandbox.sandbox import AsyncSandbox

Context = ServerRequestContext[Any, Any]

_REPLACED = (
    "The earlier sandbox had ended, so this ran in a new one, without its variables or files."
)


class McpSession:
    """One client's sandbox and tools. A sandbox that has ended is replaced at the next call."""

    def __init__(self, box_options: Mapping[str, Any], tool_options: Mapping[str, Any]) -> None:
        self._box_options = box_options
        self._tool_options = tool_options
        self._closed = self._replaced = False
        self._provision()

    def clone(self) -> "McpSession":
        return McpSession(self._box_options, self._tool_options)

    async def start(self) -> None:
        await self._box.start()

    async def close(self) -> None:
        self._closed = True
        await self._box.close()

    def list_tools(self) -> types.ListToolsResult:
        has_network = bool(self._box.policy.network)
        listed = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.input_schema,
                annotations=types.ToolAnnotations(
                    read_only_hint=tool.read_only, open_world_hint=has_network
                ),
            )
            for tool in self._tools.values()
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        """The code's failure is a result with `isError`. hutch's own is a protocol error."""
        if name not in self._tools:
            raise MCPError(types.INVALID_PARAMS, str(unknown("tool", name, self._tools)))
        try:
            if self._box.closed and not self._closed:
                self._provision()
                self._replaced = True  # until an answer says so: this call may fail or be cancelled
            answer = await self._tools[name].acall(arguments)
        except HutchError as error:
            message = f"the sandbox failed, through no fault of the code: {error}"
            raise MCPError(types.INTERNAL_ERROR, message) from error
        text = f"{_REPLACED}\n{answer.text}" if self._replaced else answer.text
        self._replaced = False
        content: list[types.ContentBlock] = [types.TextContent(type="text", text=text)]
        content += [
            types.ImageContent(type="image", data=image.base64, mime_type=image.mime)
            for image in answer.images
        ]
        return types.CallToolResult(content=content, is_error=answer.is_error)

    def _provision(self) -> None:
        self._box = AsyncSandbox(**self._box_options)
        self._tools = {tool.name: tool for tool in tools.create(self._box, **self._tool_options)}


def new_server(session_of: Callable[[Context], McpSession]) -> Server[Any]:
    async def list_tools(
        context: Context, page: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        if page and page.cursor:
            raise MCPError(types.INVALID_PARAMS, "all tools come at once; leave `cursor` out")
        return session_of(context).list_tools()

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        return await session_of(context).call_tool(call.name, call.arguments)

    return Server(
        "hutch", version=hutch.__version__, on_list_tools=list_tools, on_call_tool=call_tool
    )


async def serve_stdio(session: McpSession) -> None:
    """Returns when the client closes standard input."""
    await session.start()  # so that a policy which cannot be enforced stops the server, not a call
    server = new_server(lambda _: session)
    try:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    finally:
        await session.close()
