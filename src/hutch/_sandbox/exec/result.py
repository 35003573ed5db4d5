"""Stage 5: making a command's result from what was collected."""

from hutch._model.operations import Exit
from hutch._model.policy import Policy, limits_of
from hutch._model.result import LIMIT_NAMES, Result, Status, decide_status
from hutch._sandbox.exec.execution import Execution
from hutch._sandbox.lifecycle.core import Core


def make_result(execution: Execution, ended: Exit) -> Result:
    evidence = ended.evidence | execution.evidence
    stdout, stderr = execution.output["stdout"], execution.output["stderr"]
    truncated = stdout.truncated or stderr.truncated
    met = evidence | ended.also_met | ({Status.OUTPUT_LIMIT} if truncated else set())
    return Result(
        status=decide_status(ended.exit_code, evidence),
        exit_code=ended.exit_code,
        stdout_bytes=stdout.value(),
        stderr_bytes=stderr.value(),
        truncated=truncated,
        duration=ended.duration,
        usage=ended.usage,
        backend=execution.core.instance.backend.name,
        enforced=_enforced(execution.core, execution.job.policy),
        limits_hit=frozenset(filter(None, map(LIMIT_NAMES.get, met))),
    )


def _enforced(core: Core, policy: Policy) -> frozenset[str]:
    enforced = core.instance.enforced
    if policy is core.policy:
        return enforced
    limits = limits_of(policy)
    own = {name: getattr(limits, name) for name in ("timeout", "cpu_time", "max_output")}
    own["on_output_limit"] = limits.max_output
    return enforced - own.keys() | {name for name in own if own[name] is not None}
