"""`hutch doctor`."""

import argparse
import json
import os

from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import split_commas
from hutch._cli.streams import write

_FAILED = 1
_INCONCLUSIVE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a claimed protection fails, and 2 if a probe could not run."
    add = parser.add_argument
    add("--json", action="store_true", help="print the findings as one line of JSON")
    add("--backend", metavar="NAME,...", action="append", help="probe only these (default: all)")
    add("--image", help="for backends that run images; it needs Python, and is never pulled")


def run(args: argparse.Namespace) -> int:
    from hutch._doctor.findings import State
    from hutch._doctor.report import render
    from hutch._doctor.runner import probe_backends

    names = split_commas(args.backend or [])
    if "auto" in names:
        raise UsageError("name a backend, or leave --backend out to see which one auto picks")
    findings = probe_backends(list(dict.fromkeys(names)), args.image)
    if args.json:
        text = json.dumps(findings.to_dict()) + "\n"
    else:
        colour = os.isatty(1) and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
        text = render(findings, colour=colour, preferred=os.environ.get("HUTCH_BACKEND"))
    write(1, text.encode())
    if findings.count(State.FAILED):
        return _FAILED
    probed = [bool(column.protections) for column in findings.backends]
    is_enough = all(probed) if names else any(probed)
    return 0 if is_enough and not findings.count(State.ERROR) else _INCONCLUSIVE
