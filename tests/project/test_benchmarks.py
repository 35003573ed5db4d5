"""The benchmark harness's sampling, statistics and report."""

import itertools
import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import anatomy
import harness
import report
from harness import Benchmark, Outcome, Target


def benchmark(*targets, name="job", contenders=(), **options):
    return Benchmark(name, "a job", dict(contenders), targets, **{"rounds": 1} | options)


def verdict(target, **outcomes):
    return report.summarise(benchmark(target), outcomes)["targets"][0]["verdict"]


@pytest.mark.parametrize(("count", "p95"), [(1, 1), (19, 19), (20, 19), (21, 20), (100, 95)])
def test_the_95th_percentile_is_by_nearest_rank(count, p95):
    assert report.percentile(range(count, 0, -1), 95) == p95


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target(0.5, "peer"), "met"),
        (Target(0.5, "peer", strictly=True), "missed"),
        (Target(0.49, "peer"), "missed"),
        (Target(5), "met"),
        (Target(4.9), "missed"),
    ],
)
def test_targets_are_judged_on_medians(target, expected):
    assert verdict(target, peer=Outcome([10, 10, 1000]), hutch=Outcome([1, 5, 900])) == expected


def test_a_target_is_never_met_without_both_figures():
    gone, there = Outcome(problem=("failed", "why")), Outcome([1])
    assert verdict(Target(9, "peer"), peer=gone, hutch=there) == "not measured"
    assert verdict(Target(9, "peer"), peer=there, hutch=gone) == "not measured"


def test_the_report_shows_figures_absences_and_verdicts():
    outcomes = {
        "base": Outcome([10, 20, 30, 100]),
        "hutch": Outcome([4, 5, 9]),
        "other": Outcome(problem=("missing", "not installed")),
    }
    text = report.render(report.summarise(benchmark(Target(0.1, "base")), outcomes))
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "job: a job (ms)",
        "median p95 ratio samples",
        "base 25.0 100.0 1.000 4",
        "hutch 5.000 9.000 0.200 3",
        "other missing: not installed",
        "target for hutch: at most 0.1 x base: missed (0.200)",
    ]


def test_each_subject_is_judged_by_its_own_figures():
    outcomes = {"hutch": Outcome([1]), "twin": Outcome([3])}
    row = report.summarise(benchmark(Target(2), more_subjects=["twin"]), outcomes)
    verdicts = {each["subject"]: each["verdict"] for each in row["targets"]}
    assert verdicts == {"hutch": "met", "twin": "missed"}


def test_benchmarks_are_chosen_by_name_or_by_group():
    a, b, c = (benchmark(name=name) for name in "abc")
    groups = {"first": [a, b], "second": [c]}
    assert harness.choose(groups, []) == [a, b, c]
    assert harness.choose(groups, ["second", "a", "c"]) == [a, c]
    with pytest.raises(LookupError, match="choose from first, second, a, b, c"):
        harness.choose(groups, ["d"])


def test_samples_are_divided_by_descent_and_by_activity():
    def fork(child, parent):
        return f"python {parent} PERF_RECORD_FORK({child}:{child}):({parent}:{parent})\n"

    def sample(pid, *frames):
        return f"some name {pid} \n" + "".join(f"\tffff {frame}\n" for frame in frames) + "\n"

    kernel, python = "([kernel.kallsyms])", "PyObject_Malloc (/lib/libpython.so)"
    trace = "".join([fork(10, 10), fork(11, 10), fork(12, 11), fork(7, 2), fork(99, 1)])
    trace += sample(10, python) + sample(99, python) + sample(7, f"cleanup_net {kernel}")
    trace += 2 * sample(12, f"asm_exc_page_fault {kernel}", python)
    trace += sample(12, f"ksys_read {kernel}", python)
    assert anatomy.tally(trace, 10, ("top", "child", "grandchild")) == {
        "top": {"user": 1},
        "grandchild": {"faults": 2, "other calls": 1},
        "kernel's threads": {"namespaces": 1},
    }


def reading(function):
    yield function


def counting():
    yield itertools.count().__next__


def wrong_in_the_end():
    answers = iter([1, 1, 1, 2])
    yield lambda: harness.timed(lambda: next(answers), 1)


def absent():
    raise harness.Missing("not here")
    yield


def test_contenders_take_turns_and_a_failure_leaves_no_samples():
    contenders = {
        "a": partial(reading, time.monotonic),
        "b": partial(reading, time.monotonic),
        "count": counting,
        "slow": counting,
        "pid": partial(reading, os.getpid),
        "wrong": wrong_in_the_end,
        "absent": absent,
        "dies": partial(reading, partial(os._exit, 0)),
    }
    found = harness.measure(benchmark(contenders=contenders, rounds=2, calls=2, once=["slow"]))
    order = sorted((moment, name) for name in "ab" for moment in found[name].samples)
    assert "".join(name for _, name in order) == "aabbbbaa"
    assert found["count"].samples == [1, 2, 3, 4]  # 0 was the warm-up
    assert found["slow"].samples == [1, 2]
    assert os.getpid() not in found["pid"].samples
    assert found["wrong"] == Outcome(problem=("failed", "RuntimeError: expected 1, got 2"))
    assert found["absent"] == Outcome(problem=("missing", "not here"))
    assert found["dies"] == Outcome(problem=("failed", "its process died"))
