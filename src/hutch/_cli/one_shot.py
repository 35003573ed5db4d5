"""What `run` and `exec` share: one command in a fresh sandbox, attached to this process's stdio."""

import argparse
from typing import TYPE_CHECKING

from hutch._backends import registry
from hutch._cli import streams
from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import add_policy_flags, sandbox_options
from hutch._sandbox.options import parse_setup

if TYPE_CHECKING:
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

    options["policy"] = setup.spec.policy  # a file is read once: it may be a pipe
    options |= {"stdin": stdin or b"", "collect": args.collect}

    # Only now: asyncio is slow to import, and the backend gets ready in the meantime.
    from hutch._cli import signals

    try:
        with signals.Forwarder() as forwarder:
            from hutch._cli.relay import run_attached

            return run_attached(what, options, forwarder.attach, args.json)
    except signals.Signalled as signalled:
        return signalled.status
