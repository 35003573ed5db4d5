"""`hutch exec`."""

import argparse

from hutch._cli import one_shot
from hutch._cli.parser import UsageError
from hutch._cli.streams import Input
from hutch._sandbox.exec.programs import parse_command_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hutch exec [FLAGS] -- COMMAND [ARGUMENT...]"
    parser.epilog = "No shell reads the command. For one, run: hutch exec -- sh -c 'ls | wc -l'"
    one_shot.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.words:
        raise UsageError("nothing to run; give a command, as in `hutch exec -- ls -l`")
    return one_shot.run(parse_command_line(args.words), args, Input())
