"""A fault of hutch's own in a command's process is an exception, and never the code's exit code."""

import os
import re
import subprocess
import sys

import pytest
from support_users import PACKAGES

import hutch

pytestmark = pytest.mark.usefixtures("native")

# A preloaded module runs in the template, where it can break what a command's process will call.
FAULTS = {
    "before its order": "import os; os.setsid = lambda: 1 / 0",
    "obeying its order": "import os; os.chdir = lambda path: 1 / 0",
    "starting a script": "import os; os.getcwd = lambda: 1 / 0",
}


STARTS = {
    "run": "hutch.run('print(1)', **options)",
    "sandbox": "hutch.Sandbox(**options).run('print(1)')",
}


def call_with_preload(source, program, tmp_path):
    """In a caller of its own, since only the caller's interpreter has a template."""
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "faulty.py").write_text(source)
    folders = os.pathsep.join({os.path.dirname(each.__path__[0]) for each in PACKAGES})
    program = f"import hutch; options = dict(preload=['faulty'], backend='native'); {program}"
    command, env = [venv / "bin/python", "-c", program], os.environ | {"PYTHONPATH": folders}
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_before_the_code_starts_raises(fault, start, tmp_path):
    done = call_with_preload(FAULTS[fault], STARTS[start], tmp_path)
    assert re.search(
        r"hutch.BackendError: .*ZeroDivisionError.* in become_command:\d+", done.stderr
    )


def test_a_signal_waits_for_a_process_that_is_slow_to_set_itself_up(tmp_path):
    slow = "import os, time; setsid = os.setsid; os.setsid = lambda: (time.sleep(0.5), setsid())"
    program = "box = hutch.Sandbox(**options); box.spawn('cat'); p = box.spawn(['sleep', '60']); "
    done = call_with_preload(slow, program + "p.signal(15); print(p.wait(20).exit_code)", tmp_path)
    assert done.stdout == "143\n", done.stderr


def test_what_the_code_or_the_caller_got_wrong_is_still_a_result():
    with hutch.Sandbox(files={"plain": ""}) as box:
        results = [box.exec(["./plain"]), box.exec("true", cwd="gone"), box.exec(["nothing"])]
    assert [each.exit_code for each in results] == [126, 126, 127]
