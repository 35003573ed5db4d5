"""The checks themselves: they fail a faulty backend, and skip only for a declared reason."""

import contextlib
import json
import subprocess
import sys

import pytest

import hutch.testing
from hutch._backends.native.backend import Native
from hutch.testing import _separation
from hutch.testing._framework import Subject

pytestmark = pytest.mark.usefixtures("native")

CHECKS = {check.name: check for check in hutch.testing.checks(slow=True)}


class Loose(Native):
    """Claims to enforce a policy, and changes it."""

    def __init__(self, **changes):
        super().__init__()
        self.changes = changes

    async def open(self, spec):
        return await super().open(spec._replace(policy=spec.policy.replace(**self.changes)))


class Lacking(Native):
    def __init__(self, name):
        super().__init__()
        self.gap = {name: "it cannot"}

    async def check(self, spec):
        return await super().check(spec) | self.gap


def run_python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("the_hosts_listeners_are_out_of_reach", {"network": "host"}),
        ("open_files_cannot_be_raised", {"open_files": 128}),
        ("a_fork_bomb_is_held_and_the_sandbox_survives", {"processes": 40}),
        (
            "the_code_is_not_root_and_cannot_become_it",
            {"security": hutch.Security(no_new_privileges=False)},
        ),
    ],
)
def test_a_backend_that_breaks_its_word_fails(name, changes):
    with pytest.raises(AssertionError, match=r"^got |processes ran"):
        CHECKS[name](Loose(**changes))


def test_a_backend_that_shows_host_files_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(AssertionError, match=r"^got "):
        CHECKS["host_files_can_be_neither_read_nor_changed"](Loose(read=[tmp_path]))


def test_sandboxes_that_share_a_folder_or_a_network_fail(tmp_path):
    with pytest.raises(AssertionError, match=r"^got \['files'\]"):
        CHECKS["a_run_sees_nothing_of_the_one_before"](Loose(write={"/var/tmp": tmp_path}))
    with pytest.raises(AssertionError, match=r"^got {'TCP port', 'UDP port', 'abstract socket'}"):
        CHECKS["sandboxes_do_not_see_each_other"](Loose(network="host"))


def test_the_search_for_traces_finds_every_kind_in_its_own_sandbox():
    with contextlib.ExitStack() as cleanup:
        clues = json.loads(_separation._leave_traces(Subject({"backend": "native"}, cleanup)))
    assert set(clues["findable"]) == {
        *("interpreter", "memory", "environment", "command line", "files"),
        *("TCP port", "UDP port", "abstract socket"),
        *("System V memory", "System V semaphore", "System V queue"),
        *("POSIX memory", "POSIX semaphore", "POSIX queue"),
    }


@pytest.mark.parametrize(
    ("name", "gap"),
    [
        ("a_memory_hog_is_ended_and_the_sandbox_survives", "memory"),
        ("host_files_can_be_neither_read_nor_changed", "filesystem"),
    ],
)
def test_what_a_backend_declares_that_it_lacks_is_skipped(name, gap):
    with pytest.raises(hutch.testing.Skipped, match=gap):
        CHECKS[name](Lacking(gap))


def test_a_missing_language_is_skipped(request):
    (node,) = (language for language in hutch.languages() if language.name == "node")
    request.addfinalizer(lambda: hutch.register_language(node))
    hutch.register_language(hutch.Language("node", [".js"], ["no-such-node"]))
    with pytest.raises(hutch.testing.Skipped, match="has no no-such-node"):
        CHECKS["node_runs_within_the_default_memory"]("native")


def test_an_error_that_was_not_declared_is_a_failure():
    class Broken(Native):
        async def open(self, spec):
            raise hutch.PolicyError("too late")

    with pytest.raises(AssertionError, match="PolicyError: too late"):
        CHECKS["output_and_exit_code_come_back"](Broken())


def test_names_are_unique_and_slow_checks_are_opt_in():
    assert len(CHECKS) == len(hutch.testing.checks(slow=True))
    usual = {check.name for check in hutch.testing.checks()}
    assert CHECKS.keys() - usual == {"six_minutes_of_silence_are_not_cut_off"}


def test_the_command_line_reports_a_failure_even_under_optimisation():
    script = """
import runpy, sys, hutch
hutch.register_language(hutch.Language("python", [".py"], ["echo", "wrong"]))
assert False, "asserts are on"
try:
    runpy.run_module("hutch.testing", run_name="__main__")
finally:
    print("pytest" in sys.modules)
"""
    done = run_python("-O", "-c", script, "--backend", "native", "-k", "exit_code_come_back")
    assert done.returncode == 1
    assert done.stdout.endswith("0 passed, 0 skipped, 1 failed\nFalse\n")
    assert "got 'wrong\\n', expected '42\\n'" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [(["nativ"], "'native'"), (["native", "-k", "nonsense"], "no check has 'nonsense'")],
)
def test_the_command_line_explains_bad_input_in_one_line(args, message):
    done = run_python("-m", "hutch.testing", "--backend", *args)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
