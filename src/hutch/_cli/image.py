"""`hutch image`: build the images whose Dockerfiles come with hutch."""

import argparse

from hutch._backends.docker.build import KINDS, build
from hutch._cli.parser import UsageError
from hutch._cli.streams import say, write
from hutch._sandbox.errands import wait_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    building = actions.add_parser("build", help="build an image with git and a non-root user")
    building.add_argument(
        "kind", nargs="?", default="full", help="python, node, or both: full (the default)"
    )
    building.add_argument("--tag", metavar="NAME", help="what to call it (default: hutch-KIND)")
    building.add_argument("--python-base", metavar="IMAGE", help="in place of python:3.14-slim")
    building.add_argument("--node-base", metavar="IMAGE", help="in place of node:lts-slim")


def run(args: argparse.Namespace) -> int:
    if args.kind not in KINDS:
        raise UsageError(f"unknown image {args.kind!r}; choose from {', '.join(KINDS)}")
    tag = args.tag or f"hutch-{args.kind}"
    bases = {"PYTHON_BASE": args.python_base, "NODE_BASE": args.node_base}
    wait_for(build(args.kind, tag, bases, lambda text: write(2, text.encode())))
    say(f"built {tag}; use it with --image {tag}")
    return 0
