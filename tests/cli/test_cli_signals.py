"""`hutch run` and `hutch exec` pass on the signals that tell them to end."""

import json
import os
import subprocess
import sys
from signal import SIGHUP, SIGINT, SIGTERM
from subprocess import PIPE

import pytest
from support_needs import require_backend

from hutch.testing._expect import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.usefixtures("native")

TRAP = "trap 'echo cleaned up; exit 7' INT TERM HUP; echo ready; sleep 600 & wait"
DEAF = "trap 'echo heard' INT TERM; echo ready; while :; do sleep 600 & wait; done"


@pytest.fixture
def start():
    started = []

    def start(*words, grace=600, setup="", ready=True):
        code = f"from hutch._cli import main, signals; signals.GRACE = {grace}\n{setup}\nmain()"
        command = [sys.executable, "-c", code, words[0], "--timeout", "600", *words[1:]]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        started.append(subprocess.Popen(command, **streams, bufsize=0, start_new_session=True))
        if ready:
            assert started[-1].stdout.readline() == b"ready\n"
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def outcome(process):
    stdout, stderr = process.communicate(timeout=WAIT_TIMEOUT)
    return process.returncode, stdout, stderr


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGHUP])
def test_a_trap_runs_and_its_status_is_hutchs(start, number):
    process = start("exec", "--", "sh", "-c", TRAP)
    process.send_signal(number)
    assert outcome(process) == (7, b"cleaned up\n", b"")


@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
@pytest.mark.parametrize("backend", ["native", "landlock", "bubblewrap", "firejail", "host"])
def test_a_signal_to_the_whole_group_reaches_the_code_and_ends_no_helper(start, backend, number):
    require_backend(backend)
    process = start("exec", "--backend", backend, "--", "sh", "-c", TRAP)
    os.killpg(process.pid, number)
    assert outcome(process)[:2] == (7, b"cleaned up\n")


def test_an_ordinary_users_trap_runs(ordinary_user):
    code = f"""if True:
        import subprocess, sys
        for backend in ("native", "landlock"):
            words = ["-m", "hutch", "exec", "--backend", backend, "--", "sh", "-c", {TRAP!r}]
            process = subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE)
            process.stdout.readline()
            process.terminate()
            print(process.stdout.read(), process.wait())
    """
    assert ordinary_user.run("-c", code).stdout == "b'cleaned up\\n' 7\n" * 2


def test_python_gets_its_keyboard_interrupt(start):
    code = """if True:
        import time
        try:
            print("ready", flush=True)
            while True: time.sleep(0.05)  # one sleep would outlast a signal that came just before
        finally:
            print("saved")
    """
    process = start("run", "-c", code)
    process.send_signal(SIGINT)
    status, stdout, stderr = outcome(process)
    assert (status, stdout, stderr.splitlines()[-1]) == (130, b"saved\n", b"KeyboardInterrupt")


def test_json_has_the_result_of_code_that_the_signal_ended(start, tmp_path):
    script = "read line; touch ready; sleep 600"  # input comes once hutch knows of the process
    process = start("exec", "--json", "--project", tmp_path, "--", "sh", "-c", script, ready=False)
    process.stdin.write(b"\n")
    eventually((tmp_path / "ready").exists, "the code did not start")
    process.terminate()
    status, stdout, _ = outcome(process)
    assert status == json.loads(stdout)["exit_code"] == 143


def test_code_that_goes_on_is_killed_after_the_grace(start):
    process = start("exec", "--", "sh", "-c", "trap '' TERM; echo ready; sleep 600", grace=0.2)
    process.terminate()
    note = b"hutch: 0.2 s after SIGTERM, what was left of the code was killed\n"
    assert outcome(process) == (143, b"", note)


def test_a_repeated_sigterm_is_not_passed_on_again_and_kills_nothing(start):
    code = """if True:
        import os, select, signal
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"heard\\n"))
        os.write(1, b"ready\\n")
        while not select.select([0], [], [], 0.05)[0]: pass
        print(input())
    """
    process = start("run", "-c", code)
    process.terminate()
    assert process.stdout.readline() == b"heard\n"
    process.terminate()
    process.stdin.write(b"alive\n")
    assert outcome(process) == (0, b"alive\n", b"")


def test_a_second_ctrl_c_kills_at_once(start):
    process = start("exec", "--", "sh", "-c", DEAF)
    process.send_signal(SIGINT)
    assert process.stdout.readline() == b"heard\n"
    eventually(lambda: process.send_signal(SIGINT) or process.poll() is not None, "it lives on")
    assert process.returncode in (130, -SIGINT)  # one more may have come as it exited


@pytest.mark.parametrize("redirection", ["", "import os; os.dup2(1, 2)"])
def test_output_that_nobody_reads_does_not_outlast_the_grace(start, redirection):
    process = start("exec", "--", "sh", "-c", "trap '' INT; yes ready", grace=1, setup=redirection)
    process.send_signal(SIGINT)
    assert process.wait(WAIT_TIMEOUT) == 130


def test_a_signal_that_was_ignored_stays_so(start):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    process = start("exec", "--", "sh", "-c", "echo ready; cat", setup=nohup)
    process.send_signal(SIGHUP)
    process.stdin.write(b"alive\n")
    assert outcome(process) == (0, b"alive\n", b"")


def test_a_signal_before_the_code_starts_ends_hutch_without_running_it(start):
    stall = """
import asyncio, os
from hutch._sandbox import run
async def stall(*_):
    os.write(1, b"ready\\n")
    await asyncio.Future()
run.make_plan = stall
"""
    process = start("exec", "--", "echo", "ran", setup=stall)
    process.terminate()
    assert outcome(process) == (143, b"", b"")
