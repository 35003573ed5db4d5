"""A limit that killed or refused something is named everywhere, whatever the exit code."""

import json
import subprocess
import sys

import pytest
from support_callers import call, parametrize  # noqa: F401

import hutch
from hutch.integrations._exit_notes import limit_note
from hutch.testing._expect import eventually

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("native")

PIPED = "python3 -c 'x = b\"x\" * (600 << 20)' 2>&1 | tail -3"
KILLED = "a process was killed at the memory limit"


def hutch_exec(*flags):
    command = [sys.executable, "-m", "hutch", "exec", *flags, "--", "sh", "-c", PIPED]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_result_its_event_and_the_text_for_a_model_name_it():
    events = []
    with hutch.Sandbox(on_event=events.append) as box:
        result = box.exec(PIPED)
        (tool,) = (each for each in hutch.tools.create(box) if each.name == "exec_command")
        told = tool.call({"command": PIPED})
    assert (result.status, result.limits_hit) == ("ok", {"memory"})
    assert result.to_dict()["limits_hit"] == ["memory"]
    assert "limits_hit=['memory']" in repr(result)
    reached = [(each.limit, each.status) for each in events if each.kind == "limit.reached"]
    assert reached == [("memory", "ok")] * 2
    assert f"Limit hit: {KILLED} (256m)." in told.text
    assert limit_note(result) == f"hutch: {KILLED}\n"


def test_the_command_line_names_it():
    done = hutch_exec()
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.endswith(f"hutch: {KILLED} (256m); raise --memory if it needs more\n")
    assert json.loads(hutch_exec("--json").stdout)["limits_hit"] == ["memory"]


def test_files_left_out_at_max_file_are_named():
    code = "open('big', 'w').write('x' * 2000)"
    assert hutch.run(code, collect="big", max_file=1000).limits_hit == {"max_file"}
    assert hutch.run(code, collect="big").limits_hit == set()


def test_a_cells_value_that_was_cut_is_named():
    with hutch.Sandbox() as box:
        assert box.interpreter().run("'x' * 2000", max_output=1000).limits_hit == {"max_output"}


def test_a_disk_that_was_full_for_a_while_is_named_and_the_status_stays():
    result = hutch.run("head -c 99M /dev/zero > big; sleep 2; rm big; exit 3", "bash")
    assert (result.status, result.limits_hit) == ("error", {"disk"})


@parametrize("native", "native-ordinary", "landlock-ordinary")
def test_a_kill_of_what_an_earlier_command_left_is_named_once_by_a_later_one(call):
    program = """
        import time
        hog = "until [ -e go ]; do sleep 0.01; done; "
        hog += "python3 -c 'import time; x = b\\"x\\" * (600 << 20); time.sleep(20)'; touch dead"
        with hutch.Sandbox(backend=backend) as box:
            results = [box.exec(f"({hog}) >/dev/null 2>&1 &")]
            box.files.write("go", "")
            while not box.files.exists("dead"):
                time.sleep(0.01)
            results += [box.exec("exit 1"), box.exec("true")]
        print(json.dumps([[each.status, *each.limits_hit] for each in results]))
    """
    assert call(program) == [["ok"], ["error", "memory"], ["ok"]]


@parametrize("native", "landlock-ordinary")
def test_the_kill_of_an_idle_interpreter_is_named_by_its_next_cell(call):
    program = """
        import time
        hog = "import os, threading, time\\ndef hog():\\n"
        hog += "    while not os.path.exists('go'): time.sleep(0.01)\\n"
        hog += "    b'x' * (600 << 20)\\nthreading.Thread(target=hog).start()"
        with hutch.Sandbox(backend=backend) as box:
            python = box.interpreter()
            python.run(hog).check()
            box.files.write("go", "")
            while not python._core._kernel.exit.done():
                time.sleep(0.01)
            cells = [python.run("1"), python.run("2")]
        print(json.dumps([[each.status, each.state_lost, *each.limits_hit] for each in cells]))
    """
    assert call(program) == [["ok", True, "memory"], ["ok", False]]


def test_a_pools_next_user_hears_nothing_of_the_last_ones_limits():
    with hutch.Pool(size=1, reuse=True) as pool:
        with pool.sandbox() as box:
            box.exec(f"(sleep 0.1; {PIPED}; touch dead; sleep 60) >/dev/null 2>&1 &")
            eventually(lambda: box.files.exists("dead"), "the hog lives")
        with pool.sandbox() as box:
            assert box.exec("true").limits_hit == set()
