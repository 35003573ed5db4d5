"""Run every test marked `fuzz` on many random examples, under a cap on time and memory.

Other arguments go to pytest, such as `-k lies`. A failure shows the example that caused it.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = ["-m", "fuzz", "--hypothesis-profile=long", "--hypothesis-show-statistics", "--timeout=0"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--examples", type=int, default=10_000, help="for a test of usual cost")
    parser.add_argument("--minutes", type=float, default=30, help="after which the run fails")
    parser.add_argument("--memory", type=int, default=2048, metavar="MIB")
    given, rest = parser.parse_known_args()
    # Past this an allocation raises MemoryError, which fails the example that asked for it.
    resource.setrlimit(resource.RLIMIT_DATA, (given.memory * 2**20,) * 2)
    try:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests", *PYTEST, *rest],
            cwd=ROOT,
            env=os.environ | {"HUTCH_FUZZ_EXAMPLES": str(given.examples)},
            stdout=subprocess.PIPE,
            text=True,
            timeout=60 * given.minutes,
        )
    except subprocess.TimeoutExpired as expired:
        print((expired.stdout or b"").decode(errors="replace"))
        sys.exit(f"it took over {given.minutes:g} minutes; raise --minutes, or lower --examples")
    passed = sum(map(int, re.findall(r"(\d+) passing", done.stdout)))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(done.stdout)
    print(
        f"{passed} examples passed, in {used.ru_utime + used.ru_stime:.0f} s of CPU time"
        f" and at most {used.ru_maxrss // 1024} MiB"
    )
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
