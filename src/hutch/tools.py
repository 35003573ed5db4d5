"""Tools that let a model use a sandbox, independent of any agent framework.

box = hutch.Sandbox()
tools = {tool.name: tool for tool in hutch.tools.create(box)}
tools["run_code"].call({"code": "6 * 7"}).text
"""

from collections.abc import Iterable

from hutch._model.errors import PolicyError
from hutch._model.limits import Unlimited
from hutch._sandbox.sandbox import AsyncSandbox, Sandbox
from hutch._tools.exec_tools import ExecTools
from hutch._tools.files import FileTools
from hutch._tools.settings import parse_settings
from hutch._tools.tool import Tool
from hutch._tools.tool_result import Image, ToolResult
from hutch._validate.findings import Rule

__all__ = ["Image", "Tool", "ToolResult", "create"]


def create(
    box: Sandbox | AsyncSandbox,
    *,
    include: Iterable[str] | None = None,
    allowed_commands: Iterable[str] | None = None,
    default_timeout: float | Unlimited | None = None,
    max_timeout: float | Unlimited | None = None,
    validate: bool | Iterable[Rule] | None = None,
    max_text: int | None = None,
) -> list[Tool]:
    """Make `run_code`, `exec_command`, `read_file`, `write_file`, `edit_file` and `list_files`.

    Each has both `call` and `acall`, whichever kind `box` is. This does not start the sandbox.

    Args:
        include: The names of the tools to make.
        allowed_commands: The only programs that `exec_command` runs, by name or path, and without
            a shell. `run_code` is then left out unless `include` names it. Allowing a program that
            runs others, such as `python`, `find` or `git`, allows everything.
        default_timeout: Seconds for a call that asks for none; the policy's `timeout` unless given.
        max_timeout: The most that the model may ask for; the longer of those two unless given.
        validate: Refuse code that `hutch.validate` flags. A list gives it more rules.
        max_text: The most characters in one answer; 16,000 unless given.
    """
    if not isinstance(box, Sandbox | AsyncSandbox):
        raise PolicyError(f"tools need a hutch.Sandbox or AsyncSandbox, not {type(box).__name__}")
    settings = parse_settings(
        box.policy, include, allowed_commands, default_timeout, max_timeout, validate, max_text
    )
    known = ExecTools(box._core, settings).definitions()
    known |= FileTools(box._core, settings.max_text).definitions()
    return [Tool(name, known[name], box, settings.max_text) for name in settings.names]
