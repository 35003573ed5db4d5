"""smolagents' `CodeAgent`, with a scripted model."""

import os

import pytest
from support_integrations import require

import hutch

require("smolagents")

from smolagents import ChatMessage, CodeAgent, FinalAnswerTool, Model, tool

from hutch.integrations.smolagents import HutchExecutor

pytestmark = pytest.mark.usefixtures("native")


class Scripted(Model):
    def __init__(self, steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **_):
        return ChatMessage(role="assistant", content=f"<code>\n{next(self.steps)}\n</code>")


@tool
def host_pid(offset: int) -> int:
    """The id of the process that runs this tool.

    Args:
        offset: What to add to it.
    """
    if offset < 0:
        raise ValueError("too low")
    return os.getpid() + offset


def agent(*steps, box=None, tools=(host_pid,), **options):
    executor = HutchExecutor(**box or {})
    return CodeAgent(list(tools), Scripted(steps), executor=executor, verbosity_level=-1, **options)


def test_code_runs_inside_and_tools_outside(any_backend):
    steps = (
        "import os\nfound = host_pid(offset=n)\nprint(os.getcwd())\n[n, 'a']",
        "final_answer({'found': found})",
    )
    with agent(*steps, box={"backend": any_backend}) as coder:
        assert coder.run("Go.", additional_args={"n": 1}) == {"found": os.getpid() + 1}
    assert coder.memory.steps[1].observations.startswith("Execution logs:\n/workspace\n")
    assert coder.memory.steps[1].action_output == [1, "a"]
    assert coder.python_executor.box.closed


def test_a_failed_step_shows_its_error_and_what_it_printed():
    with agent("print('so far')\nhost_pid(-1)", "final_answer(None)") as coder:
        assert coder.run("Go.") is None
    failed = coder.memory.steps[1]
    assert "so far" in failed.observations
    assert "ValueError: too low" in failed.error.message


def test_the_final_answer_ends_the_step_and_passes_through_its_tool():
    class Doubled(FinalAnswerTool):
        def forward(self, answer):
            return {answer * 2}

    step = "try:\n    final_answer(answer=21)\nexcept Exception:\n    pass\nprint('went on')"
    with agent(step, tools=[Doubled()]) as coder:
        assert coder.run("Go.") == {42}
    assert "went on" not in coder.memory.steps[1].observations


def test_a_timeout_keeps_the_variables():
    with agent("x = 5\nwhile True: pass", "final_answer(x)", box={"timeout": 2}) as coder:
        assert coder.run("Go.") == 5
    assert "timed out" in coder.memory.steps[1].error.message


def test_tools_and_arguments_come_back_after_a_restart():
    with agent("import os; os._exit(3)", "final_answer(host_pid(n))") as coder:
        assert coder.run("Go.", additional_args={"n": 2}) == os.getpid() + 2
    assert "restarted" in coder.memory.steps[1].observations


def test_a_managed_agent_can_be_called():
    with (
        agent("final_answer('from below')", name="helper", description="Helps.") as helper,
        agent("final_answer(helper(task='Help.'))", managed_agents=[helper]) as coder,
    ):
        assert "from below" in coder.run("Go.")


def test_an_argument_that_is_not_json_is_refused_before_any_step():
    with agent() as coder, pytest.raises(hutch.PolicyError, match=r"'rows'.*JSON"):
        coder.run("Go.", additional_args={"rows": object()})


def test_a_broken_sandbox_ends_the_run(breakable):
    backend, kill = breakable

    @tool
    def wreck() -> None:
        """Kills the container."""
        kill()

    steps = ("wreck()\nimport time; time.sleep(20)", "final_answer('went on')")
    with agent(*steps, box={"backend": backend}, tools=[wreck]) as coder:
        with pytest.raises((hutch.BackendError, hutch.SandboxClosedError)):
            coder.run("Go.")
        assert next(coder.model.steps) == steps[1]
