"""Deep Agents, with a scripted model."""

import asyncio

import pytest
from support_integrations import require

import hutch

require("deepagents")

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from hutch.integrations.deepagents import HutchSandbox

pytestmark = pytest.mark.usefixtures("native")

TASK = {"messages": [{"role": "user", "content": "Go."}]}


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def agent(backend, *calls):
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": str(number)}])
        for number, (name, args) in enumerate(calls)
    ]
    return create_deep_agent(Scripted(messages=iter([*turns, "done"])), backend=backend)


def test_an_agent_writes_a_program_and_runs_it():
    with hutch.Sandbox() as box:
        write = ("write_file", {"file_path": "/workspace/a.py", "content": "print(6 * 7)"})
        state = agent(HutchSandbox(box), write, ("execute", {"command": "python a.py"})).invoke(
            TASK
        )
    assert state["messages"][-2].text.startswith("42\n")


async def test_a_model_cannot_lengthen_the_timeout():
    async with hutch.AsyncSandbox(timeout=2) as box:
        call = ("execute", {"command": "echo so far; sleep 20", "timeout": 60})
        state = await agent(HutchSandbox(box), call).ainvoke(TASK)
    assert "so far\nhutch: the command timed out" in state["messages"][-2].text


def test_a_broken_sandbox_ends_the_run(breakable):
    backend, kill = breakable
    with hutch.Sandbox(backend=backend) as box:
        doomed = agent(HutchSandbox(box), ("execute", {"command": "sleep 20"}))
        kill()
        with pytest.raises((hutch.BackendError, hutch.SandboxClosedError)):
            doomed.invoke(TASK)
        with pytest.raises(hutch.SandboxClosedError):
            HutchSandbox(box)


def test_a_closed_sandbox_is_not_a_missing_file():
    with hutch.Sandbox() as box:
        backend = HutchSandbox(box)
    with pytest.raises(hutch.SandboxClosedError):
        backend.download_files(["/workspace/a"])


async def test_cancelling_stops_the_command():
    async with hutch.AsyncSandbox() as box:
        running = asyncio.create_task(HutchSandbox(box).aexecute("echo $$ > p; mv p pid; sleep 60"))
        while not await box.files.exists("pid"):
            await asyncio.sleep(0.05)
        running.cancel()
        await asyncio.wait([running])
        assert not (await box.exec("kill -0 $(cat pid)")).ok


def test_a_lost_sandbox_raises(failures_lose_the_sandbox):
    with hutch.Sandbox() as box, pytest.raises(hutch.SandboxClosedError, match="lost"):
        HutchSandbox(box).execute("false")
