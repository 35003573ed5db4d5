"""`python -m hutch.testing`: run the checks without a test framework."""

import argparse
import sys
import time
import traceback

from hutch._backends import registry
from hutch._model.errors import HutchError
from hutch._model.operations import Spec
from hutch._model.policy import Policy
from hutch._runtime.sync_bridge import wait_for
from hutch.testing import Check, Skipped, checks


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m hutch.testing", description="Check that a backend behaves as hutch says."
    )
    parser.add_argument("--backend", required=True, metavar="NAME", help="the backend to check")
    parser.add_argument("--image", help="the image, for a backend that runs images")
    parser.add_argument(
        "-k",
        dest="parts",
        action="append",
        metavar="TEXT",
        help="run only the checks with this in their name; may be repeated",
    )
    parser.add_argument("--slow", action="store_true", help="also run those that take minutes")
    return parser


def _run(check: Check, backend: str, image: str | None) -> str:
    started = time.monotonic()
    outcome, reason = "passed", ""
    try:
        check(backend, image=image)
    except Skipped as skip:
        outcome, reason = "skipped", f": {skip}"
    except AssertionError:
        outcome = "FAILED"
        traceback.print_exc()
    print(f"{outcome:7} {check.name} ({time.monotonic() - started:.1f} s){reason}", flush=True)
    return outcome


def main() -> int:
    parser = _parser()
    given = parser.parse_args()
    parts = given.parts or [""]
    chosen = [each for each in checks(slow=given.slow) if any(p in each.name for p in parts)]
    if not chosen:
        parser.exit(2, f"no check has {' or '.join(map(repr, parts))} in its name\n")
    try:
        spec = Spec(Policy(), image=given.image)
        wait_for(registry.select(registry.candidates(given.backend), spec))
    except HutchError as error:
        parser.exit(2, f"{error}\n")
    outcomes = [_run(check, given.backend, given.image) for check in chosen]
    print(", ".join(f"{outcomes.count(o)} {o.lower()}" for o in ("passed", "skipped", "FAILED")))
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
