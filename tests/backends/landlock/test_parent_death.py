"""With no PID namespace, the code must still end when all of hutch's processes die at once."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest
from support_needs import require_backend

from hutch.testing._expect import eventually

LEAVERS = {
    "landlock": "sleep 97 & setsid sleep 97 & (setsid sleep 97 &); set -m; sleep 97 & sleep 97",
    "host": "sleep 97 & sleep 97 & (sleep 97 &); sleep 97 & sleep 97",
}
STARTS = ["hutch.run(code, 'bash', backend=name)", "hutch.Sandbox(backend=name).exec(code)"]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def signal_all(processes, number):
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # it was ending as it was listed
            each.send_signal(number)


@pytest.mark.parametrize("start", STARTS, ids=["run", "exec"])
@pytest.mark.parametrize("backend", LEAVERS)
def test_the_code_ends_when_the_caller_and_every_helper_are_killed(backend, start, tmp_path):
    require_backend(backend)
    program = f"import hutch, sys; name, code = sys.argv[1:]; {start}"
    command = [sys.executable, "-c", program, backend, LEAVERS[backend]]
    with subprocess.Popen(command) as popen:
        caller = psutil.Process(popen.pid)

        def named(*names):
            found = []
            for each in filter(is_running, caller.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [each] * (each.name() in names)
            return found

        eventually(lambda: len(named("sleep")) == 5, "the code did not start")
        code = named("sleep", "bash")
        helpers = [caller, *(set(caller.children(recursive=True)) - set(code))]
        try:
            for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another go
                signal_all(helpers, number)
            eventually(lambda: not any(map(is_running, code)), "the code lives on")
        finally:
            signal_all(code, signal.SIGKILL)
    subprocess.run([*command[:-1], "true"], check=True)  # which sweeps up what they left
