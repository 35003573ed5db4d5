"""Evaluations in Inspect, with a scripted model."""

import asyncio
import subprocess
import sys

import pytest
from support_integrations import require

import hutch

require("inspect_ai")

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)

from hutch.integrations.inspect_ai import HutchConfig, HutchEnvironment

pytestmark = pytest.mark.usefixtures("native")


def evaluate(spec, calls, tmp_path):
    """Returns the log, and the sample's box. The score is what the model left in answer.txt."""
    calls = [("bash", {"command": each}) if isinstance(each, str) else each for each in calls]
    outputs = [ModelOutput.for_tool_call("mockllm", *call) for call in calls]
    outputs.append(ModelOutput.from_content("mockllm", "done"))
    for output in outputs:
        output.usage = ModelUsage()  # or Inspect downloads a tokenizer to count
    boxes = []

    @scorer(metrics=[accuracy()])
    def answer():
        async def score(state, target):
            boxes.append(sandbox().as_type(HutchEnvironment).box)
            return Score(value=await sandbox().read_file("answer.txt") == target.text)

        return score

    task = inspect_ai.Task(
        dataset=[Sample("Go.", target="a\nb\n", files={"in.txt": "b\n"}, setup="echo a >> in.txt")],
        solver=[use_tools(bash(), text_editor()), generate()],
        scorer=answer(),
        sandbox=spec,
    )
    model = get_model("mockllm/model", custom_outputs=outputs, memoize=False)
    (log,) = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none")
    return log, boxes


def test_the_entry_point_makes_the_name_known():
    code = (
        "from inspect_ai.util._sandbox.registry import registry_find_sandboxenv as find;"
        "print(find('hutch').__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "HutchEnvironment\n"


def test_a_sample_is_set_up_solved_scored_and_closed(tmp_path):
    log, (box,) = evaluate("hutch", ["sort in.txt > answer.txt"], tmp_path)
    assert log.status == "success"
    assert log.samples[0].scores["answer"].value is True
    assert box.closed


def test_the_tools_that_inspect_installs_work(tmp_path):
    create = {"command": "create", "path": "/workspace/answer.txt", "file_text": "a\nb\n"}
    log, _ = evaluate("hutch", [("text_editor", create)], tmp_path)
    assert log.samples[0].scores["answer"].value is True


def test_a_policy_file_sets_the_limits(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("timeout = 3")
    log, _ = evaluate(("hutch", str(policy)), ["sort in.txt > answer.txt; sleep 60"], tmp_path)
    (told,) = (each for each in log.samples[0].messages if each.role == "tool")
    assert told.error.type == "timeout"


def test_a_config_picks_the_image_and_survives_the_log(image_with_python, tmp_path):
    config = HutchConfig(backend="docker", image=image_with_python)
    spec = SandboxEnvironmentSpec("hutch", config)
    log, (box,) = evaluate(spec, ["sort in.txt > answer.txt"], tmp_path)
    assert (box.backend, log.samples[0].scores["answer"].value) == ("docker", True)
    assert read_eval_log(log.location).eval.sandbox.config == config


async def test_a_broken_sandbox_is_unavailable_rather_than_a_failed_command(breakable):
    backend, kill = breakable
    async with hutch.AsyncSandbox(backend=backend) as box:
        environment = HutchEnvironment(box)
        running = asyncio.create_task(environment.exec(["sleep", "60"]))
        await asyncio.to_thread(kill)
        for call in (running, environment.read_file("a"), environment.write_file("a", "")):
            with pytest.raises(SandboxUnavailableError):
                await call


async def test_limits_are_told_apart():
    async with hutch.AsyncSandbox(memory="64m", max_file="1k") as box:
        environment = HutchEnvironment(box)
        hog = await environment.exec(["python", "-c", "b'x' * 2**28"])
        assert (hog.success, hog.stderr) == (False, "hutch: the command ran out of memory\n")
        with pytest.raises(SandboxTimeoutError) as caught:
            await environment.exec(["sh", "-c", "echo so far; sleep 60"], timeout=2)
        assert (caught.value.reason, caught.value.truncated_output) == ("command", "so far\n")
        await environment.exec(["sh", "-c", "head -c 2000 /dev/zero > large"])
        with pytest.raises(OutputLimitExceededError, match="1k"):
            await environment.read_file("large")


async def test_what_a_model_sends_or_prints_is_a_result():
    async with hutch.AsyncSandbox() as box:
        environment = HutchEnvironment(box)
        assert "NUL" in (await environment.exec(["echo", "\0"])).stderr
        pretending = "echo 'hutch: /bin/sh: Permission denied' >&2; exit 126"
        assert (await environment.exec(["/bin/sh", "-c", pretending])).returncode == 126


async def test_only_the_sandboxs_own_user_may_be_named():
    async with hutch.AsyncSandbox() as box:
        environment = HutchEnvironment(box)
        own = (await environment.exec(["whoami"])).stdout.strip()
        await environment.write_file("a", "one\r\n", user=own)
        with pytest.raises(SandboxUserUnsupportedError):
            await environment.write_file("a", "two", user="root")
        assert await environment.read_file("a") == "one\r\n"


async def test_a_lost_sandbox_is_unavailable(failures_lose_the_sandbox):
    async with hutch.AsyncSandbox() as box:
        with pytest.raises(SandboxUnavailableError, match="lost"):
            await HutchEnvironment(box).exec(["false"])
