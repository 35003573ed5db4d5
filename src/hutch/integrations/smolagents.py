"""A Python executor for smolagents: `CodeAgent(..., executor=HutchExecutor())`."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from hutch._model.cell import Cell
from hutch._model.errors import PolicyError
from hutch._model.result import CommandError
from hutch._sandbox.options import SandboxOptions
from hutch._sandbox.sandbox import Sandbox
from hutch.integrations._exit_notes import limit_note, on_own_lines, raise_if_lost
from hutch.integrations._extras import needs

with needs("smolagents", "smolagents>=1.26,<1.27"):
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
    from smolagents.utils import truncate_content

__all__ = ["HutchExecutor"]

_STATE_LOST = "hutch: the interpreter restarted, so earlier variables and imports are gone\n"
_DEFINE_TOOLS = """\
def _define_tools(names):
    from host import call_tool

    class FinalAnswer(BaseException):
        "Ends the step, through any `except Exception`."

    def stand_in(name):
        def tool(*args, **kwargs):
            result = call_tool(name, args, kwargs)
            if name == "final_answer":
                raise FinalAnswer
            return result

        tool.__name__ = tool.__qualname__ = name
        return tool

    globals().update({name: stand_in(name) for name in names})

globals().pop("_define_tools")(globals().pop("_tool_names"))
"""


class _Tools:
    """Separate from the executor, or the sandbox would refer to it and never be collected."""

    def __init__(self) -> None:
        self.by_name: dict[str, Callable[..., Any]] = {}
        self.answers: list[Any] = []

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        answers = self.answers  # this step's, even if the tool outlasts it
        result = self.by_name[name](*args, **kwargs)
        if name != "final_answer":
            return result
        answers.append(result)
        return None


class HutchExecutor(PythonExecutor):
    """Runs the agent's code in a sandbox, and its tools and managed agents in your process.

    It takes the keywords of `hutch.Sandbox`. That sandbox is `box`, and `cleanup()` closes it.
    """

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        if options.get("functions") is not None:
            raise PolicyError("HutchExecutor takes no functions=; give the agent tools instead")
        self._tools = _Tools()
        self._variables: dict[str, Any] = {}
        self._logs = ""
        self._is_prepared = False
        options["functions"] = {"call_tool": self._tools.call}
        self.box = Sandbox(**options)

    @property
    def state(self) -> dict[str, Any]:
        """What the last step printed. Raises if the sandbox is broken.

        `CodeAgent` treats any exception from a step as the code's fault, and goes on. It reads
        this while it handles one, which is the only chance to end the run instead.
        """
        self.box.start()
        return {"_print_outputs": self._logs}

    def send_tools(self, tools: Mapping[str, Callable[..., Any]]) -> None:
        self._tools.by_name = dict(tools)
        self._prepare(self._variables)

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._prepare(self._variables | variables)

    def __call__(self, code_action: str) -> CodeOutput:
        self._logs, self._tools.answers = "", []
        if not self._is_prepared:
            self._prepare(self._variables)
        cell = self.box.interpreter().run(code_action)
        raise_if_lost(cell)
        self._is_prepared = not cell.state_lost
        restarted = _STATE_LOST if cell.state_lost else ""
        self._logs = on_own_lines(
            truncate_content(on_own_lines(cell.stdout, cell.stderr)), restarted
        )
        if self._tools.answers:
            return CodeOutput(self._tools.answers[0], self._logs, is_final_answer=True)
        if not cell.ok:
            raise InterpreterError(_failure(cell))
        self._logs = on_own_lines(self._logs, limit_note(cell))
        return CodeOutput(_value(cell), self._logs, is_final_answer=False)

    def cleanup(self) -> None:
        self.box.close()

    def _prepare(self, variables: dict[str, Any]) -> None:
        names = {"_tool_names": list(self._tools.by_name)}
        cell = self.box.interpreter().run(_DEFINE_TOOLS, variables=variables | names)
        raise_if_lost(cell)
        cell.check()
        self._variables, self._is_prepared = variables, True


def _failure(cell: Cell) -> str:
    traceback = truncate_content(cell.error.traceback) if cell.error else ""
    return on_own_lines(traceback, limit_note(cell)) or f"the code exited with {cell.exit_code}"


def _value(cell: Cell) -> Any:
    try:
        return cell.json()
    except CommandError:
        return cell.value
