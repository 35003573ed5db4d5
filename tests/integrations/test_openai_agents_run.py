"""The OpenAI Agents SDK, with its scripted model."""

import asyncio
import base64
import io
import json
from pathlib import Path

import pytest
from support_integrations import require

import hutch

require("agents")

from agents import Agent, RunConfig, Runner, UserError
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from hutch.integrations.openai_agents import HutchSandboxClient, function_tools

pytestmark = pytest.mark.usefixtures("native")


def scripted(name, *calls):
    turns = [[function_call(name, each, call_id=str(number))] for number, each in enumerate(calls)]
    return ScriptedModel([*turns, [assistant_message("done")]])


async def answers(agent, **sandbox):
    config = RunConfig(
        tracing_disabled=True, sandbox=SandboxRunConfig(**sandbox) if sandbox else None
    )
    result = await Runner.run(agent, "Go.", run_config=config)
    items = [item for item in result.new_items if item.type == "tool_call_output_item"]
    return [item.raw_item["output"] for item in items]


def shell_agent(*commands, **options):
    model = scripted("exec_command", *({"cmd": each, "yield_time_ms": 60_000} for each in commands))
    return SandboxAgent(name="coder", model=model, capabilities=[Shell()], **options)


async def test_a_sandbox_agent_works_in_its_manifest(any_backend):
    manifest = Manifest(
        root="/app",
        entries={"src/a.py": File(content=b"import os; print(os.getcwd(), os.environ['WHO'])")},
        environment=Environment(value={"WHO": "me"}),
    )
    events = []
    client = HutchSandboxClient(backend=any_backend, on_event=events.append)
    agent = shell_agent("python src/a.py", "exit 3", "echo \0", default_manifest=manifest)
    ran, failed, refused = await answers(agent, client=client)
    assert ran.endswith("exited with code 0\nOutput:\n/app me\n")
    assert "exited with code 3" in failed
    assert "NUL" in refused
    assert isinstance(events[-1], hutch.SandboxClosed)


async def test_the_default_capabilities_edit_files():
    patches = ("*** Add File: a/b.txt\n+one", "*** Update File: a/b.txt\n@@\n-one\n+two")
    texts = [f"*** Begin Patch\n{patch}\n*** End Patch\n" for patch in patches]
    call = {"type": "custom_tool_call", "name": "apply_patch"}
    turns = [[ResponseCustomToolCall(**call, call_id=text[20:23], input=text)] for text in texts]
    agent = SandboxAgent(name="coder", model=ScriptedModel([*turns, [assistant_message("done")]]))
    async with await HutchSandboxClient().create() as session:
        await answers(agent, session=session)
        assert (await session.exec("cat a/b.txt")).stdout.strip() == b"two"


async def test_a_model_cannot_lengthen_the_timeout():
    (told,) = await answers(shell_agent("sleep 20"), client=HutchSandboxClient(timeout=3))
    assert "timed out" in told


async def test_the_root_follows_a_backend_that_cannot_mount(landlock, tmp_path):
    client = HutchSandboxClient(backend="landlock")
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await first.write(Path("a"), io.BytesIO(b"kept"))
    async with await client.resume(first.state) as second:
        assert (await second.exec("cat a")).stdout == b"kept"


async def test_a_stored_session_resumes_with_its_files(any_backend, tmp_path):
    client = HutchSandboxClient(backend=any_backend)
    manifest = Manifest(entries={"scratch": File(content=b"fresh", ephemeral=True)})
    content = bytes(range(256)) * 2**13  # more than max_output
    first = await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path), manifest=manifest)
    async with first:
        await first.write(Path("a/data"), io.BytesIO(content))
        assert (await first.exec("echo used > scratch; ln -s /bin/sh shell")).ok()
    assert not await first.running()
    stored = json.dumps(client.serialize_session_state(first.state))
    async with await client.resume(client.deserialize_session_state(json.loads(stored))) as second:
        assert (await second.read(Path("a/data"))).read() == content
        assert (await second.exec("./shell -c 'cat scratch'")).stdout == b"fresh"


async def test_a_snapshot_that_does_not_fit_is_an_error_rather_than_cut(tmp_path):
    client = HutchSandboxClient(max_file="64k")
    session = await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path))
    with pytest.raises(errors.WorkspaceArchiveReadError) as caught:
        async with session:
            await session.exec("head -c 100000 /dev/zero > large")
    await client.delete(session)
    assert "max_file" in caught.value.context["reason"]


async def test_files_keep_to_the_workspace():
    async with await HutchSandboxClient().create() as session:
        await session.exec("ln -s /etc/passwd link")
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("link"))
        with pytest.raises(hutch.PolicyError, match="one user"):
            await session.exec("id", user="root")


async def test_a_host_folder_cannot_be_put_where_a_restore_would_empty_it(tmp_path):
    with pytest.raises(hutch.PolicyError, match="project="):
        HutchSandboxClient(project=tmp_path)
    for inside in ("/workspace", "/workspace/out"):
        with pytest.raises(hutch.PolicyError, match="would empty"):
            await HutchSandboxClient(write={inside: tmp_path}).create()


async def test_a_broken_sandbox_ends_the_run_and_is_not_replaced(breakable):
    backend, kill = breakable
    async with await HutchSandboxClient(backend=backend).create() as session:
        running = asyncio.create_task(session.exec("sleep 20"))
        await asyncio.to_thread(kill)
        with pytest.raises(errors.ExecTransportError):
            await running
        with pytest.raises(hutch.SandboxClosedError):
            await answers(shell_agent("true"), session=session)


async def test_function_tools_keep_state_and_return_images():
    png = b"\x89PNG\r\n\x1a\nplot"
    plot = f"class Plot:\n    def _repr_png_(self): return {png!r}\nPlot()"
    model = scripted("run_code", {"code": "x = 6"}, {"code": "x * 7"}, {"cod": ""}, {"code": plot})
    async with hutch.AsyncSandbox() as box:
        agent = Agent(name="coder", model=model, tools=function_tools(hutch.tools.create(box)))
        _, value, refused, (_, image) = await answers(agent)
    assert value.endswith("42")
    assert refused.startswith("error:")
    assert image["image_url"] == f"data:image/png;base64,{base64.b64encode(png).decode()}"


async def test_function_tools_on_a_closed_sandbox_end_the_run():
    async with hutch.AsyncSandbox() as box:
        tools = function_tools(hutch.tools.create(box))
    with pytest.raises(UserError, match="is closed"):
        await answers(Agent(name="coder", model=scripted("run_code", {"code": "1"}), tools=tools))


async def test_a_lost_sandbox_ends_the_run(failures_lose_the_sandbox):
    with pytest.raises((UserError, errors.ExecTransportError), match="lost"):
        await answers(shell_agent("false"), client=HutchSandboxClient())
    async with hutch.AsyncSandbox() as box:
        model = scripted("exec_command", {"command": "false"})
        agent = Agent(name="coder", model=model, tools=function_tools(hutch.tools.create(box)))
        with pytest.raises(UserError, match="lost"):
            await answers(agent)
