"""Break things under hutch at random moments, and see that it says so clearly, and recovers.

    python stress/faults.py native
    python stress/faults.py docker --only container caller --times 3 --seed 7

During a fault, a call gives the right result, `sandbox_lost`, or an error of hutch's, and never
hangs. After it, the next run works, what was stored opens, and nothing more is held than before.
The seed fixes the moments, but not where the scheduler has got to by then. Run it as root.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import time
from collections import Counter

import faults_work
import psutil
from enclosure import MEMORY, Enclosure, Failure, eventually, generation, guests_and_forkers

_FORKED = ("broker", "template", "guest", "forker", "caller", "disk", "descriptors")
FAULTS = {
    "native": _FORKED,
    "landlock": _FORKED,
    "wasm": ("template", "worker", "caller", "disk", "descriptors"),
    "docker": ("container", "caller", "disk", "descriptors"),
}
_SHARE_OF_NEW_CALLERS = 0.25  # so that faults strike while hutch starts, too


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend", choices=FAULTS)
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="these, rather than all")
    parser.add_argument("--times", type=int, default=20, help="for each fault")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    known = FAULTS[given.backend]
    if set(faults := given.only or known) - set(known):
        parser.error(f"the faults of {given.backend} are {', '.join(known)}")
    try:
        with Enclosure(given.backend, small_disk="disk" in faults) as enclosure:
            inject(enclosure, faults, given.times, given.seed)
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")


def inject(enclosure, faults, times, seed):
    nothing = enclosure.census()
    enclosure.start_caller()
    enclosure.call(faults_work.store, enclosure.folder)
    enclosure.call(faults_work.recover, enclosure.folder)
    _replace_caller(enclosure)  # the next finds caches filled, and holds files of theirs open
    enclosure.call(faults_work.warm_up, enclosure.folder)
    enclosure.end_slots()
    allowed = {kind: held for kind, held in enclosure.census().items() if kind not in MEMORY}
    for fault in faults:
        print(f"{fault}, {times} times", flush=True)
        seen = Counter()
        for number in range(times):
            chance = random.Random(f"{seed} {fault} {number}")
            if chance.random() < _SHARE_OF_NEW_CALLERS:
                _replace_caller(enclosure)
            seen += _suffer(enclosure, fault, chance)
            enclosure.call(faults_work.recover, enclosure.folder)
            enclosure.end_slots()
            enclosure.expect_at_most(allowed)
        for outcome, count in seen.most_common():
            print(f"{count:6}  {outcome}", flush=True)
    enclosure.call(faults_work.forget)
    enclosure.kill_caller()
    if enclosure.name == "wasm":  # a killed caller's folder stays until the next one sweeps it
        nothing["temporary files"] = allowed["temporary files"]
    enclosure.expect_at_most(nothing)
    print(f"passed: {len(faults) * times} faults")


def _suffer(enclosure, fault, chance):
    folder, first = enclosure.folder, chance.randrange(100)
    if fault == "descriptors":
        left = int(32 * chance.random() ** 2)
        return enclosure.call(faults_work.work_short_of_descriptors, folder, first, left)
    (folder / "go").touch()
    enclosure.begin(faults_work.work, folder, first)
    longest = 2 if enclosure.name == "docker" else 0.3
    time.sleep(chance.uniform(0, longest))
    if fault == "caller":
        _replace_caller(enclosure)
        return Counter(["its processes and containers ended by themselves"])
    with contextlib.ExitStack() as stack:
        if fault == "disk":
            size, spared = chance.choice([(2**16, 0), (0, chance.randrange(8))])
            stack.enter_context(enclosure.full_disk(size, spared))
            time.sleep(longest)
        elif fault == "container":
            _kill_container(enclosure, chance)
        else:
            _kill_helper(enclosure, fault, chance)
        os.rename(folder / "go", folder / "stop")  # which frees nothing on the disk
        return enclosure.answer()


def _replace_caller(enclosure):
    enclosure.kill_caller()
    enclosure.expect_at_most({"processes": 0})
    eventually(lambda: not enclosure.containers(running=True), "a container outlived its caller")
    enclosure.start_caller()


def _kill_helper(enclosure, kind, chance):
    def candidates():
        if kind in ("guest", "forker"):
            return guests_and_forkers(enclosure.caller, enclosure.name)[kind]
        depth = FAULTS[enclosure.name].index(kind) + 1  # they are listed from the eldest down
        return generation(enclosure.caller, depth)

    victim = chance.choice(eventually(candidates, f"there is no {kind} to kill"))
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.kill()
        eventually(lambda: victim.status() == psutil.STATUS_ZOMBIE, f"a {kind} would not die")


def _kill_container(enclosure, chance):
    how = chance.choice([["kill"], ["rm", "--force"]])

    def strike():
        running = enclosure.containers(running=True)[:1]
        command = ["docker", *how, *running]
        return running and subprocess.run(command, capture_output=True).returncode == 0

    eventually(strike, "there is no container to kill")


if __name__ == "__main__":
    main()
