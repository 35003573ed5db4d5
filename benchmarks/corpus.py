"""Programs with tests, made from the exercises: each in three kinds of case, right or with its bug.

The verdict that each should get is worked out here, by calling the function, and not by hutch.
"""

import random
import subprocess
import sys
from typing import NamedTuple

from exercises import EXERCISES

_KINDS = ("test", "stdin", "call")
_NAMES = ("solve", "answer", "compute", "evaluate", "work_out")
_SHARE_WITH_BUG = 0.3


class Program(NamedTuple):
    id: str
    code: str
    cases: list[dict]
    verdict: str


def programs(count=300):
    return [_program(number) for number in range(count)]


def _program(number):
    rng = random.Random(number)
    exercise = EXERCISES[number % len(EXERCISES)]
    kind = _KINDS[number % len(_KINDS)]
    source = exercise.source
    if rng.random() < _SHARE_WITH_BUG:
        source = source.replace(*exercise.bug)
    inputs = [exercise.inputs(rng) for _ in range(5 if kind == "test" else rng.randint(1, 4))]
    right, tried = load(exercise.source), load(source)
    pairs = [(args, right(*args)) for args in inputs]
    verdicts = (_verdict(tried, *pair) for pair in pairs)
    verdict = next((each for each in verdicts if each != "accepted"), "accepted")

    name = rng.choice(_NAMES)
    code = source.replace("solve", name)
    if kind == "test":
        cases = [{"test": "\n".join(f"assert {name}(*{a!r}) == {value!r}" for a, value in pairs)}]
    elif kind == "call":
        cases = [{"call": name, "args": args, "expected": value} for args, value in pairs]
    else:
        code += f"print({name}(*eval(input())))\n"
        cases = [{"stdin": f"{args!r}\n", "expected": str(value)} for args, value in pairs]
    return Program(f"{exercise.name}-{number}", code, cases, verdict)


def load(source):
    names = {}
    exec(source, names)
    return names["solve"]


def _verdict(function, args, expected):
    try:
        return "accepted" if function(*args) == expected else "wrong_answer"
    except Exception:
        return "runtime_error"


def judge_uncontained(program):
    """As a grader with no sandbox does: one bare interpreter for each case."""
    verdicts = [_try_uncontained(program.code, case) for case in program.cases]
    return next((each for each in verdicts if each != "accepted"), "accepted")


def _try_uncontained(code, case):
    if "call" in case:
        code += f"print({case['call']}(*{case['args']!r}))"
    command = [sys.executable, "-c", code + case.get("test", "")]
    done = subprocess.run(command, input=case.get("stdin", ""), capture_output=True, text=True)
    if done.returncode:
        return "wrong_answer" if "AssertionError" in done.stderr else "runtime_error"
    is_right = done.stdout.split() == str(case.get("expected", "")).split()
    return "accepted" if is_right else "wrong_answer"
