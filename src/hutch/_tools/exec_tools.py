"""`run_code` and `exec_command`."""

import shlex

from hutch._model.errors import BackendUnavailableError
from hutch._model.languages import find_language, languages
from hutch._model.limits import UNLIMITED
from hutch._model.policy import limits_of
from hutch._model.result import Result
from hutch._model.sizes import format_size
from hutch._runtime import event_loop
from hutch._sandbox import commands
from hutch._sandbox.interpreter.kernel import KINDS
from hutch._sandbox.interpreter.session import interpreter
from hutch._sandbox.lifecycle.core import Core
from hutch._tools import describe_result
from hutch._tools.allowed_commands import AllowedCommands
from hutch._tools.arguments import Parameter, RefusedError
from hutch._tools.settings import ToolSettings
from hutch._tools.tool import ToolDefinition
from hutch._tools.tool_result import ToolResult
from hutch._validate.check import can_check, validate

_MAX_ISSUES = 5

_RUN_CODE = (
    "Run code in a sandbox. Python and Node work like a notebook: variables and imports are kept "
    "between calls, the last expression's value is shown, top-level await works, and matplotlib "
    "plots come back as images. Other languages run as a script each time."
)
_WITH_SHELL = (
    "Run a shell command in the sandbox's workspace. Each call is a new shell: files are kept, "
    "but `cd` and variables are not. It gets no input, so use non-interactive flags."
)
_WITHOUT_SHELL = (
    "Run one program in the sandbox's workspace. There is no shell: quotes work, but pipes, "
    "redirection, `;`, `&&`, variables and wildcards do not. Allowed programs: {}."
)
_FUNCTIONS = (
    "\n\nThe code can call these functions, with JSON values: `from host import NAME` in Python, "
    '`await require("host").NAME(...)` in Node.\n{}'
)


class ExecTools:
    def __init__(self, core: Core, settings: ToolSettings) -> None:
        self._core = core
        self._settings = settings
        entries, rules = settings.allowed_commands, settings.rules
        self._allowed = None if entries is None else AllowedCommands(core, entries)
        names = [language.name for language in languages()]
        self._languages = [name for name in names if rules is None or can_check(name, rules)]

    def definitions(self) -> dict[str, ToolDefinition]:
        limits, functions = self._limits(), self._core.setup.functions
        calling = _FUNCTIONS.format(functions.describe()) if functions else ""
        about = _WITHOUT_SHELL.format(self._allowed.listed) if self._allowed else _WITH_SHELL
        code = Parameter("code", "string", "The source code to run.", required=True)
        choices = f"One of {', '.join(self._languages)}. The default is python."
        language = Parameter("language", "string", choices)
        command = Parameter("command", "string", "The command line to run.", required=True)
        timeout = Parameter("timeout", "number", self._about_timeout())
        return {
            "run_code": ToolDefinition(
                f"{_RUN_CODE} {limits}{calling}", [code, language, timeout], self._run_code
            ),
            "exec_command": ToolDefinition(
                f"{about} {limits}", [command, timeout], self._exec_command
            ),
        }

    async def _run_code(
        self, code: str, language: str = "python", timeout: float | None = None
    ) -> ToolResult:
        name, seconds = find_language(language or "python").name, self._seconds(timeout)
        if name not in self._languages:
            raise RefusedError(f"{name} is not allowed; use {', '.join(self._languages)}")
        await self._validate_code(code, name)
        result: Result
        try:
            if name in KINDS:
                cells = await interpreter(self._core, name)
                result = await cells.run(code, timeout=seconds or UNLIMITED)
            else:
                result = await commands.run(self._core, code, name, timeout=seconds or UNLIMITED)
        except BackendUnavailableError:  # the sandbox has started, so this is about the language
            raise RefusedError(f"{name} is not installed here; use another language") from None
        return describe_result.to_tool_result(result, seconds, self._core.policy, self._settings)

    async def _exec_command(self, command: str, timeout: float | None = None) -> ToolResult:
        what = await self._allowed.argv(command) if self._allowed else command
        await self._validate_code(what if isinstance(what, str) else shlex.join(what), "bash")
        seconds = self._seconds(timeout)
        result = await commands.exec(self._core, what, timeout=seconds or UNLIMITED)
        return describe_result.to_tool_result(result, seconds, self._core.policy, self._settings)

    async def _validate_code(self, code: str, language: str) -> None:
        if (rules := self._settings.rules) is None:
            return
        issues = (await event_loop.in_thread(lambda: validate(code, language, rules=rules))).issues
        if issues:
            found = (f"line {i.line}: {i.message} ({i.rule})" for i in issues[:_MAX_ISSUES])
            raise RefusedError("\n".join(["nothing was run. Change this and try again:", *found]))

    def _seconds(self, asked: float | None) -> float | None:
        if asked is None:
            return self._settings.default_timeout
        return min(asked, self._settings.max_timeout or asked)

    def _about_timeout(self) -> str:
        default, most = self._settings.default_timeout, self._settings.max_timeout
        text = "Seconds until it is stopped."
        text += "" if default is None else f" The default is {default:g}."
        return text if most is None else f"{text} The most is {most:g}."

    def _limits(self) -> str:
        network, memory = self._core.policy.network, limits_of(self._core.policy).memory
        if not network:
            text = "There is no network, so nothing can be downloaded or installed."
        elif isinstance(network, bool | str):
            text = "The network is on."
        else:
            text = f"The network reaches only {', '.join(network)}."
        return text if memory is None else f"{text} Memory is limited to {format_size(memory)}."
