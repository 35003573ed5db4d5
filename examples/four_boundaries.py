"""Run one program behind four different boundaries, and then three programs that misbehave.

    python examples/four_boundaries.py [BACKEND...] [--image IMAGE] [--accel tcg]

`docker` and `wasm` need their extras. `microvm` needs QEMU, and `hutch image build vm`.
"""

import argparse
import sys

import hutch

PROGRAM = """
import csv, statistics, sys
with open("heights.csv") as file:
    heights = [int(row[sys.argv[1]]) for row in csv.DictReader(file)]
print(f"{input()}: {statistics.median(heights)}")
"""
FILES = {"heights.csv": "tree,metres\noak,31\nfir,58\nyew,17\n"}

# Each with its timeout, and the status that it must get. The hog stops by itself at 512 MiB.
MISBEHAVING = {
    "endless loop": ("while True: pass", 1, "timeout"),
    "long sleep": ("import time; time.sleep(3600)", 1, "timeout"),
    "memory hog": ("held = [b'x' * 2**20 for _ in range(512)]", 60, "memory_limit"),
}


def try_out(name: str, backend: object) -> bool:
    with hutch.Sandbox(backend=backend, files=FILES, memory="64m") as box:
        output = box.run(PROGRAM, args=["metres"], stdin="median\n").check().stdout
        print(f"{name:<8} {'program':<13} {output}", end="")
        as_expected = output == "median: 31\n"
        for label, (code, timeout, expected) in MISBEHAVING.items():
            status = box.run(code, timeout=timeout).status
            print(f"{name:<8} {label:<13} {status}")
            as_expected &= status == expected
    return as_expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", default=["native", "docker", "wasm", "microvm"])
    parser.add_argument("--image", help="for docker, in place of the official Python image")
    parser.add_argument("--accel", help="for microvm: kvm or tcg")
    args = parser.parse_args()
    configured = {"docker": hutch.Docker(image=args.image), "microvm": hutch.MicroVM(args.accel)}
    outcomes = []
    for name in args.backends:
        try:
            outcomes.append(try_out(name, configured.get(name, name)))
        except hutch.BackendUnavailableError as error:
            print(f"{name:<8} {error}", file=sys.stderr)
            outcomes.append(False)
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
