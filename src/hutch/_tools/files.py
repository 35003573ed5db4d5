"""`read_file`, `write_file`, `edit_file` and `list_files`."""

import asyncio
import re
from contextlib import aclosing

from hutch._model.error_text import quote
from hutch._model.operations import Entry
from hutch._model.policy import limits_of
from hutch._sandbox.files.api import FilesCore
from hutch._sandbox.files.upload import check_whole_file
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.options import to_bytes
from hutch._tools import tool_result
from hutch._tools.arguments import Parameter, RefusedError
from hutch._tools.tool import ToolDefinition
from hutch._tools.tool_result import Image, ToolResult

_FOOTER_LENGTH = 150
_MAX_UTF8_BYTES = 4

_PATH = Parameter("path", "string", "The file's path, relative to the workspace.", required=True)
_READ = (
    _PATH,
    Parameter("offset", "integer", "The line to start at. The first is 1."),
    Parameter("limit", "integer", "How many lines to read at most."),
)
_WRITE = (_PATH, Parameter("content", "string", "All of the file's text.", required=True))
_EDIT = (
    _PATH,
    Parameter("old_string", "string", "The exact text to replace, spaces included.", required=True),
    Parameter("new_string", "string", "The text to put in its place.", required=True),
    Parameter("replace_all", "boolean", "Replace every occurrence. The default is false."),
)
_LIST = (
    Parameter("path", "string", "The folder. The default is the workspace itself."),
    Parameter("recursive", "boolean", "Include what its folders hold. The default is false."),
)


class FileTools:
    def __init__(self, core: Core, max_text: int) -> None:
        self._files = FilesCore(core)
        self._max_file = limits_of(core.policy).max_file
        self._budget = max_text - _FOOTER_LENGTH
        self._write_lock = asyncio.Lock()  # models edit one file with several calls at once

    def definitions(self) -> dict[str, ToolDefinition]:
        read = "Read a text file, or look at an image, in the sandbox's workspace."
        write = "Create or replace a text file in the sandbox's workspace, making its folders."
        edit = "Replace text in a file in the sandbox's workspace. The text must occur just once."
        listing = "List a folder in the sandbox's workspace, with each file's size in bytes."
        return {
            "read_file": ToolDefinition(read, _READ, self._read, read_only=True),
            "write_file": ToolDefinition(write, _WRITE, self._write),
            "edit_file": ToolDefinition(edit, _EDIT, self._edit),
            "list_files": ToolDefinition(listing, _LIST, self._list, read_only=True),
        }

    async def _read(self, path: str, offset: int = 1, limit: int | None = None) -> ToolResult:
        start, window = await self._from_line(path, offset)
        if mime := tool_result.image_type(start):
            return await self._read_image(path, mime)
        if b"\0" in start:
            raise RefusedError(f"{quote(path)} is not UTF-8 text; use code to read it")
        if not start:
            return ToolResult("[the file is empty]")
        if not window:
            raise RefusedError(f"{quote(path)} ends before line {offset}; use a smaller `offset`")
        text = window.decode(errors="replace")
        lines = re.findall(r".*\n|.+", text[: self._budget])[:limit]
        if sum(map(len, lines)) == len(text):
            return ToolResult(text)
        if not lines[-1].endswith("\n") and len(lines) == 1:
            note = f"line {offset} is cut here; use code to read the rest of it, or go on"
            return ToolResult(f"{lines[0]}\n[{note} with offset={offset + 1}]")
        lines = lines if lines[-1].endswith("\n") else lines[:-1]
        end = offset + len(lines)
        return ToolResult(f"{''.join(lines)}[lines {offset}-{end - 1}; go on with offset={end}]")

    async def _from_line(self, path: str, line: int) -> tuple[bytes, bytes]:
        """The file's start, and from `line` on a little more than fits. The rest is not fetched."""
        start, window, skipped = b"", bytearray(), 0
        async with aclosing(self._files.iter_bytes(path)) as pieces:
            async for piece in pieces:
                start = start or piece[:8192]
                *passed, rest = piece.split(b"\n", min(line - 1, len(piece)))
                line -= len(passed)
                window += rest if line == 1 else b""
                if len(window) > _MAX_UTF8_BYTES * (self._budget + 1) or b"\0" in start:
                    break
                skipped += len(piece) if line > 1 else 0
                check_whole_file(path, skipped, self._max_file)
        return start, bytes(window)

    async def _read_image(self, path: str, mime: str) -> ToolResult:
        data = bytearray()
        async with aclosing(self._files.iter_bytes(path)) as pieces:
            async for piece in pieces:
                data += piece
                if len(data) > tool_result.LARGEST_IMAGE:
                    raise RefusedError(f"{quote(path)} is too large to show; make a smaller copy")
        return ToolResult(f"{quote(path)} is an image ({mime}).", [Image(mime, bytes(data))])

    async def _write(self, path: str, content: str) -> ToolResult:
        data = to_bytes(content)
        async with self._write_lock:
            await self._files.write(path, data)
        return ToolResult(f"Wrote {len(data)} bytes to {quote(path)}.")

    async def _edit(
        self, path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> ToolResult:
        if not old_string:
            raise RefusedError("`old_string` is empty; give the text to replace")
        old, new = to_bytes(old_string), to_bytes(new_string)
        async with self._write_lock:
            content = await self._files.read_bytes(path)  # so that bytes which are not UTF-8 stay
            if 0 < content.count(b"\n") == content.count(b"\r\n"):
                old, new = (re.sub(rb"\r?\n", b"\r\n", each) for each in (old, new))
            if not (count := content.count(old)):
                raise RefusedError(
                    f"`old_string` is not in {quote(path)}; read the file and copy the text exactly"
                )
            if count > 1 and not replace_all:
                raise RefusedError(
                    f"`old_string` occurs {count} times in {quote(path)}; "
                    "add the text around the one that you mean, or set `replace_all`"
                )
            check_whole_file(path, len(content) + count * (len(new) - len(old)), self._max_file)
            await self._files.write(path, content.replace(old, new))
        where = f"{count} places" if count > 1 else f"line {_line_of(content, old)}"
        return ToolResult(f"Edited {quote(path)} at {where}.")

    async def _list(self, path: str = ".", recursive: bool = False) -> ToolResult:
        entries = await self._files.list(path or ".", recursive=recursive)
        rows, budget = [], self._budget
        # The nearest first, so that one deep folder cannot crowd out the others.
        for entry in sorted(entries, key=lambda entry: entry.path.count("/")):
            if (budget := budget - len(row := _row(entry)) - 1) < 0:
                break
            rows.append(row)
        rows.sort()
        if left_out := len(entries) - len(rows):
            rows.append(f"[{left_out:,} more entries are cut; list one folder at a time]")
        return ToolResult("\n".join(rows) or "[the folder is empty]")


def _line_of(content: bytes, part: bytes) -> int:
    return content.count(b"\n", 0, content.index(part)) + 1


def _row(entry: Entry) -> str:
    ending = {
        "directory": "/",
        "file": f" ({entry.size})",
        "symlink": f" -> {_name(entry.target or '')}",
    }
    return _name(entry.path) + ending.get(entry.type, " (special file)")


def _name(path: str) -> str:
    """A name with a line break in it must not pass for two entries."""
    return path if path.isprintable() else ascii(path)
