"""What `run` and `exec` share: one command in a fresh sandbox, standing in for this process."""

import argparse
from typing import TYPE_CHECKING, Any

from hutch._backends import head_start
from hutch._cli import streams
from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import add_policy_flags, sandbox_options
from hutch._sandbox.options import parse_setup

if TYPE_CHECKING:
    from hutch._sandbox.programs import Program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON, in place of the output")
    add("--collect", metavar="GLOB", action="append", help="with --json: files that the code made")
    add("--package", metavar="NAME", action="append", dest="packages", help="install this first")
    add_policy_flags(parser)
    parser.set_defaults(words=[])


def run(
    what: "Program | str | tuple[str, ...]", args: argparse.Namespace, stdin: streams.Input | None
) -> int:
    if args.collect and not args.json:
        raise UsageError("--collect needs --json; to keep files on the host, use --write")
    options = sandbox_options(args) | {"packages": args.packages}
    setup = parse_setup(options, (), single_use=True)
    head_start.begin(setup.backend, setup.spec)

    # Only now: asyncio is slow to import, and the backend gets ready in the meantime.
    from hutch._cli import ending
    from hutch._cli.relay import Relay
    from hutch._sandbox.errands import wait_for
    from hutch._sandbox.once import run_once

    policy = options["policy"] = setup.spec.policy  # a file is read once, for it may be a pipe
    job: dict[str, Any] = {"stdin": stdin, "collect": args.collect}
    if args.json:
        import json

        result = wait_for(run_once(what, options | job))
        streams.write(1, json.dumps(result.to_dict()).encode() + b"\n")
    else:
        relay = Relay(policy)
        result = wait_for(run_once(what, options | job | relay.overrides, relay.listen))
        relay.finish(result)
        if note := ending.explain(result, policy, cut=relay.capped and result.truncated):
            relay.end_line()
            streams.say(note)
    return ending.exit_status(result)
