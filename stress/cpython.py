"""Run modules of CPython's own test suite in a sandbox and outside, and list what differs.

The outside half needs `bwrap`, which gives it a network of only loopback. It never runs as root.
The exit code is 1 if a test that passes outside does not pass inside.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import hutch

MODULES = (
    "test_asyncio",
    "test_subprocess",
    "test_multiprocessing_fork",
    "test_sqlite3",
    "test_tempfile",
)
NOBODY = 65534
TIMEOUT = 1200
REPORT = "report.xml"
# Some releases of 3.11 install these tests, but not the module that names them.
STAND_INS = {
    "test_multiprocessing_fork_whole.py": "from test import _test_multiprocessing as tests\n"
    "tests.install_tests_in_module_dict(globals(), 'fork')\n"
}


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


UNREPORTED = Outcome("failed", "a subtest, or its class's set-up")


def arguments(module: str) -> list[str]:
    """Without `-u`, no test that needs a resource such as the network is enabled."""
    chosen = ["--testdir=.", f"{module}_whole"] if f"{module}_whole.py" in STAND_INS else [module]
    return ["-m", "test", "--junit-xml", REPORT, *chosen]


def run_inside(module: str, backend: str) -> dict[str, Outcome]:
    room = {"memory": "1g", "processes": 500, "cpus": hutch.UNLIMITED, "timeout": TIMEOUT}
    with hutch.Sandbox(backend=backend, files=STAND_INS, **room) as box:
        result = box.exec(["python", *arguments(module)])
        if not box.files.exists(REPORT):
            sys.exit(f"{module} left no report on {backend}: {result!r}\n{result.stdout[-2000:]}")
        return outcomes(box.files.read_bytes(REPORT))


def run_outside(module: str) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        for name, source in STAND_INS.items():
            Path(folder, name).write_text(source)
        command = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
            command += ["--tmpfs", Path.home()]  # nobody could reach an interpreter in there
            for prefix in {sys.base_prefix, sys.prefix}:
                command += ["--dir", prefix, "--ro-bind", prefix, prefix]
            command += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        done = subprocess.run(
            [*command, sys.executable, *arguments(module)],
            cwd=folder,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        if not (report := Path(folder, REPORT)).exists():
            sys.exit(f"{module} left no report outside:\n{(done.stdout + done.stderr)[-2000:]}")
        return outcomes(report.read_bytes())


def outcomes(report: bytes) -> dict[str, Outcome]:
    found = {}
    for case in ElementTree.fromstring(report).iter("testcase"):
        outcome = Outcome("passed")
        for tag, verdict in (("skipped", "skipped"), ("failure", "failed"), ("error", "failed")):
            if (detail := case.find(tag)) is not None:
                reason = detail.get("message") or detail.text or ""
                outcome = Outcome(verdict, reason.strip().partition("\n")[0][:150])
        if name := case.get("name"):  # a test whose subtest fails has none
            found[name] = outcome
    return found


def tally(found: dict[str, Outcome]) -> str:
    counts = Counter(outcome.verdict for outcome in found.values())
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("passed", "skipped", "failed"))


def compare(module: str, backend: str) -> int:
    """Print the differences, and return how many tests pass only outside."""
    with ThreadPoolExecutor(1) as thread:  # the tests mostly sleep
        running = thread.submit(run_outside, module)
        inside, outside = run_inside(module, backend), running.result()
    unreported = dict.fromkeys(sorted(outside.keys() | inside.keys()), UNREPORTED)
    outside, inside = unreported | outside, unreported | inside
    print(f"{module}\n  outside: {tally(outside)}\n  {backend}: {tally(inside)}")
    lost = 0
    for name, before in outside.items():
        if before.verdict != (after := inside[name]).verdict:
            reason = after.reason or before.reason
            print(f"  {name}: {before.verdict} outside, {after.verdict} inside: {reason}")
            lost += before.verdict == "passed"
    sys.stdout.flush()
    return lost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES, metavar="MODULE")
    parser.add_argument("--backend", default="native")
    given = parser.parse_args()
    return int(sum(compare(module, given.backend) for module in given.modules) > 0)


if __name__ == "__main__":
    sys.exit(main())
