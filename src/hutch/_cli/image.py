"""`hutch image`: build the images whose Dockerfiles come with hutch, and what a microVM boots."""

import argparse
import contextlib

from hutch._backends.docker.build import KINDS, build
from hutch._backends.microvm.backend import require_platform
from hutch._cli.parser import UsageError
from hutch._cli.streams import Output, say
from hutch._runtime.sync_bridge import wait_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    building = actions.add_parser("build", help="build an image for docker, or for microvm")
    kinds = "python, node, or both: full (the default), with git and a non-root user; or vm"
    building.add_argument("kind", nargs="?", default="full", help=kinds)
    building.add_argument("--tag", metavar="NAME", help="what to call it (default: hutch-KIND)")
    building.add_argument("--python-base", metavar="IMAGE", help="in place of python:3.14-slim")
    building.add_argument("--node-base", metavar="IMAGE", help="in place of node:lts-slim")
    building.add_argument("--kernel", metavar="FILE", help="for vm: a vmlinuz, in place of apt's")


def run(args: argparse.Namespace) -> int:
    if args.kind == "vm":
        return _build_vm(args)
    if args.kind not in KINDS:
        raise UsageError(f"unknown image {args.kind!r}; choose from {', '.join(KINDS)}, vm")
    if args.kernel is not None:
        raise UsageError("--kernel is for `hutch image build vm`; leave it out")
    tag = args.tag or f"hutch-{args.kind}"
    bases = {"PYTHON_BASE": args.python_base, "NODE_BASE": args.node_base}
    with contextlib.closing(Output(2)) as output:
        wait_for(build(args.kind, tag, bases, lambda text: output.write(text.encode())))
    say(f"built {tag}; use it with --image {tag}")
    return 0


def _build_vm(args: argparse.Namespace) -> int:
    if args.tag or args.python_base or args.node_base:
        raise UsageError("a VM runs the host's programs; leave --tag and the bases out")
    require_platform()
    from hutch._backends.microvm import build as vm

    say(f"built {vm.build(args.kernel, say)}; use it with --backend microvm")
    return 0
