"""What a judgement keeps of its cases' output and values."""

import re

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")

MIB = 2**20


def kept(judgement):
    return [
        len(case.result.stdout_bytes) + len(case.result.stderr_bytes) for case in judgement.cases
    ]


def test_output_is_bounded_in_all_but_is_judged_whole():
    right = "x" * (MIB - 1) + "y"
    code = f"import sys; sys.stdout.write('x' * {MIB - 1} + input())"
    cases = [{"stdin": last, "expected": right} for last in "y" * 10 + "nny"]
    judgement = hutch.judge(code, cases)
    assert [case.passed for case in judgement.cases] == [True] * 10 + [False, False, True]
    whole = [size == MIB for size in kept(judgement)]
    assert whole == [True] * 8 + [False, False, True, False, False]  # and the first failure
    assert [not case.result.truncated for case in judgement.cases] == whole
    assert re.fullmatch(r"x+\n\[\.{3} \d+ bytes cut \.{3}\]\nx+y", judgement.cases[8].result.stdout)
    assert kept(judgement)[8] <= 1024


def test_a_second_cut_counts_the_first():
    code = f"import sys; sys.stderr.write('x' * {3 * MIB})"
    last = hutch.judge(code, [{"expected": ""}] * 10).cases[-1].result.stderr
    assert len(last) <= 1024 and last.count("x") + int(re.search(r"\d+", last)[0]) == 3 * MIB


@pytest.mark.parametrize("max_output", ["4m", "unlimited"])
def test_a_higher_max_output_keeps_more(max_output):
    code = f"import sys; sys.stderr.write('x' * {3 * MIB})"
    assert kept(hutch.judge(code, [{"expected": ""}] * 4, max_output=max_output)) == [3 * MIB] * 4


def test_values_are_bounded_too_and_small_ones_stay():
    code = "def f(n): return [0] * n"
    cases = [{"call": "f", "args": [n], "expected": [0] * n} for n in [300_000] * 4 + [2]]
    judgement = hutch.judge(code, cases)
    assert judgement.passed
    assert [len(case.value or ()) for case in judgement.cases] == [300_000] * 3 + [0, 2]
    assert "too large to keep" in judgement.cases[3].message
    assert judgement.cases[3].result.truncated


def test_a_compile_error_counts_each_time_that_it_is_repeated():
    judgement = hutch.judge("'" + "x" * 100_000, [{"expected": ""}] * 1000)
    assert {case.verdict for case in judgement.cases} == {"compile_error"}
    assert kept(judgement)[0] > 100_000 and sum(kept(judgement)) < 10 * MIB
