"""Running one command with its output and status passed through this process."""

import contextlib
import os
from typing import Any

from hutch._cli import result_status, streams
from hutch._model.policy import Policy, given_fields, limits_of
from hutch._model.result import Result
from hutch._runtime.stderr_log import prefix_warnings
from hutch._runtime.sync_bridge import in_caller, wait_for
from hutch._sandbox.exec.options import OnStart, StreamName
from hutch._sandbox.exec.programs import Runnable
from hutch._sandbox.run import run_once

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_MARKER_SIZE = 32  # bytes of a truncated stream's head that the truncation marker may replace


def run_attached(what: Runnable, options: dict[str, Any], on_start: OnStart, as_json: bool) -> int:
    """Returns the exit status."""
    prefix_warnings()
    execute = _print_result if as_json else _relay_output
    return result_status.exit_status(execute(what, options, on_start))


def _print_result(what: Runnable, options: dict[str, Any], on_start: OnStart) -> Result:
    import json

    result = wait_for(run_once(what, options, on_start=on_start))
    streams.write(1, json.dumps(result.to_dict()).encode() + b"\n")
    return result


def _relay_output(what: Runnable, options: dict[str, Any], on_start: OnStart) -> Result:
    with contextlib.closing(Relay(policy := options["policy"])) as relay:
        prefix_warnings(relay.say)
        result = wait_for(run_once(what, options | relay.overrides, relay.listen, on_start))
        relay.finish(result)
    if note := relay.explain_filtering():
        relay.say(note)
    if note := result_status.explain(result, policy, cut=relay.capped and result.truncated):
        relay.say(note)
    return result


class Relay:
    """Output goes out as it comes, unless the policy asks for a cap.

    The default `max_output` guards a caller's memory, which a pipe does not need. Under a cap, the
    part that is sure to be in the result goes out live, and the rest of the result at the end.
    """

    def __init__(self, policy: Policy) -> None:
        limit = limits_of(policy).max_output
        asked = "max_output" in given_fields(policy) or policy.on_output_limit == "kill"
        self._live = max(0, limit // 2 - _MARKER_SIZE) if asked and limit is not None else None
        self._sent = dict.fromkeys(_DESCRIPTORS, 0)
        self._outputs = {name: streams.Output(fd) for name, fd in _DESCRIPTORS.items()}
        self._mid_line = False
        self._same_file = os.path.sameopenfile(1, 2)
        self.capped = self._live is not None
        # With no limit the result would hold a copy of everything, which nobody reads.
        self.overrides = {"max_output": 0, "on_output_limit": "truncate"} if limit is None else {}

    async def listen(self, stream: StreamName, _: str, data: bytes) -> None:
        if self._live is not None:
            data = data[: self._live - self._sent[stream]]
        if data:
            await in_caller(self._send, stream, data)

    def finish(self, result: Result) -> None:
        if self.capped:
            self._send("stdout", result.stdout_bytes[self._sent["stdout"] :])
            self._send("stderr", result.stderr_bytes[self._sent["stderr"] :])

    def close(self) -> None:
        for output in self._outputs.values():
            output.close()

    def explain_filtering(self) -> str | None:
        if count := sum(each.filter.dropped for each in self._outputs.values() if each.filter):
            sequences = f"{count:,} escape sequence{'s' * (count != 1)}"
            return f"kept {sequences} from the terminal; a pipe or a file gets every byte"
        return None

    def say(self, message: str) -> None:
        """Print a message on a line of its own."""
        if self._mid_line:
            self._send("stderr", b"\n")
        streams.say(message)

    def _send(self, stream: StreamName, data: bytes) -> None:
        self._outputs[stream].write(data)
        self._sent[stream] += len(data)
        if data and (stream == "stderr" or self._same_file):
            self._mid_line = not data.endswith(b"\n")
