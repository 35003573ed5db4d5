"""What `run` and `exec` share: one command in a fresh sandbox, attached to this process's stdio."""

import argparse
import contextlib
from typing import TYPE_CHECKING, Any

from hutch._backends import registry
from hutch._cli import streams
from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import add_policy_flags, sandbox_options
from hutch._sandbox.options import parse_setup

if TYPE_CHECKING:
    from hutch._cli.signals import Forwarder
    from hutch._model.result import Result
    from hutch._sandbox.exec.programs import Runnable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON, in place of the output")
    add("--collect", metavar="GLOB", action="append", help="with --json: files that the code made")
    add("--package", metavar="NAME", action="append", dest="packages", help="install this first")
    add_policy_flags(parser)
    parser.set_defaults(words=[])


def run(what: "Runnable", args: argparse.Namespace, stdin: streams.Input | None) -> int:
    if args.collect and not args.json:
        raise UsageError("--collect needs --json; to keep files on the host, use --write")
    options = sandbox_options(args) | {"packages": args.packages}
    setup = parse_setup(options, (), single_use=True)
    registry.prestart(setup.backend, setup.spec)

    # Only now: asyncio is slow to import, and the backend gets ready in the meantime.
    from hutch._cli import result_status, signals
    from hutch._runtime.stderr_log import prefix_warnings

    prefix_warnings()
    options["policy"] = setup.spec.policy  # a file is read once: it may be a pipe
    options |= {"stdin": stdin or b"", "collect": args.collect}
    try:
        with signals.Forwarder() as forwarder:
            execute = _print_result if args.json else _relay_output
            return result_status.exit_status(execute(what, options, forwarder))
    except signals.Signalled as signalled:
        return signalled.status


def _print_result(what: "Runnable", options: dict[str, Any], forwarder: "Forwarder") -> "Result":
    import json

    from hutch._runtime.sync_bridge import wait_for
    from hutch._sandbox.run import run_once

    result = wait_for(run_once(what, options, on_start=forwarder.attach))
    streams.write(1, json.dumps(result.to_dict()).encode() + b"\n")
    return result


def _relay_output(what: "Runnable", options: dict[str, Any], forwarder: "Forwarder") -> "Result":
    from hutch._cli import result_status
    from hutch._cli.relay import Relay
    from hutch._runtime.stderr_log import prefix_warnings
    from hutch._runtime.sync_bridge import wait_for
    from hutch._sandbox.run import run_once

    with contextlib.closing(Relay(policy := options["policy"])) as relay:
        prefix_warnings(relay.say)
        result = wait_for(run_once(what, options | relay.overrides, relay.listen, forwarder.attach))
        relay.finish(result)
    if note := relay.explain_filtering():
        relay.say(note)
    if note := result_status.explain(result, policy, cut=relay.capped and result.truncated):
        relay.say(note)
    return result
