"""`hutch run` and `hutch exec`, as whole processes."""

import base64
import json
import os
import pty
import shlex
import subprocess
import sys
from subprocess import DEVNULL, PIPE

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")

HUTCH = [sys.executable, "-m", "hutch"]
PATIENCE = 60
ARGV = "import sys; print(sys.argv[1:])"


def cli(*words, **options):
    if "input" not in options:
        options.setdefault("stdin", DEVNULL)
    options = {"stdout": PIPE, "stderr": PIPE} | options
    return subprocess.run([*HUTCH, *words], timeout=PATIENCE, **options)


def in_shell(template, *words):
    line = template.format(shlex.join([*HUTCH, *words]))
    return subprocess.run(
        ["bash", "-c", line], stdin=DEVNULL, capture_output=True, timeout=PATIENCE
    )


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def start():
    started = []

    def start(*words, **options):
        options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | options
        started.append(subprocess.Popen([*HUTCH, *words], **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("status", [0, 3, 124, 137])
def test_the_codes_own_status_and_streams_come_through_without_comment(status):
    code = f"import sys; print('out'); print('err', file=sys.stderr); sys.exit({status})"
    assert outcome(cli("run", "-c", code)) == (status, b"out\n", b"err\n")


def test_a_file_runs_in_the_language_of_its_suffix(tmp_path):
    (tmp_path / "greet.sh").write_text('echo "$0 $1"')
    assert cli("run", "greet.sh", "you", cwd=tmp_path).stdout == b"greet.sh you\n"


def test_code_comes_from_stdin_in_any_language():
    assert cli("run", "-", "a", input=ARGV.encode()).stdout == b"['a']\n"
    assert cli("run", "--language", "bash", "-", input=b"echo $((6*7))").stdout == b"42\n"


def test_endless_code_on_stdin_is_refused():
    done = in_shell("yes | {}", "run", "-")
    assert done.returncode == 125
    assert b"16 MiB" in done.stderr


def test_empty_code_runs():
    assert outcome(cli("run", "-c", "")) == (0, b"", b"")


def test_words_after_two_dashes_are_the_codes():
    done = cli("run", "-c", ARGV, "a", "-1", "--", "--timeout", "--", "", "--help")
    assert done.stdout == b"['a', '-1', '--timeout', '--', '', '--help']\n"


def test_a_limit_after_the_file_still_holds(tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(600)")
    assert cli("run", tmp_path / "slow.py", "--timeout", "0.2").returncode == 124


def test_exec_passes_its_words_to_no_shell():
    done = cli("exec", "--", "printf", "%s|", "$HOME", "a b", "*", b"\xff")
    assert outcome(done) == (0, b"$HOME|a b|*|\xff|", b"")


def test_a_missing_program_is_the_codes_failure():
    done = cli("exec", "--", "no-such-program")
    assert done.returncode == 127
    assert b"no-such-program" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--max-output", "unlimited"]])
def test_streams_are_exact_however_long(flags):
    data = os.urandom(3 * 2**20)
    done = cli("exec", *flags, "--", "sh", "-c", "cat >f; cat f; cat f >&2", input=data)
    assert outcome(done) == (0, data, data)


def test_streams_are_live_both_ways(start):
    process = start("exec", "--", "cat")
    for line in (b"one\n", b"two\n"):
        process.stdin.write(line)
        process.stdin.flush()
        assert process.stdout.readline() == line
    process.stdin.close()
    assert process.wait(PATIENCE) == 0


def test_stdin_that_never_ends_does_not_hold_up_the_exit(start):
    assert start("run", "-c", "pass").wait(PATIENCE) == 0
    assert outcome(in_shell("yes | {}", "run", "-c", "print(1)")) == (0, b"1\n", b"")


@pytest.mark.parametrize(("code", "typed"), [("print('hi')", b""), ("print(input())", b"hi\n")])
def test_a_terminal_is_read_as_it_is_typed_on(code, typed):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(typed)
        assert outcome(cli("run", "-c", code, stdin=stdin)) == (0, b"hi\n", b"")


def test_a_job_in_the_background_is_not_stopped_by_its_terminal():
    job = shlex.join([*HUTCH, "run", "-c", "import sys; sys.stdin.read(); sys.exit(7)"])
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb"), open(terminal, "rb+", buffering=0) as tty:
        command = ["setsid", "--ctty", "--wait", "bash", "-c", f"set -m; {job} & wait $!"]
        done = subprocess.run(command, stdin=tty, stdout=tty, stderr=tty, timeout=PATIENCE)
    assert done.returncode == 7


def test_non_blocking_streams_lose_nothing(start):
    (their_input, feed), (drain, their_output) = os.pipe(), os.pipe()
    os.set_blocking(their_input, False)
    os.set_blocking(their_output, False)
    code = "print('ready', flush=True); print(input() * 2**20)"
    start("run", "-c", code, stdin=their_input, stdout=their_output)
    os.close(their_input)
    os.close(their_output)
    with open(drain, "rb") as output, open(feed, "wb", buffering=0) as keys:
        assert output.readline() == b"ready\n"
        keys.write(b"x\n")
        assert output.read() == b"x" * 2**20 + b"\n"


@pytest.mark.parametrize("redirection", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-", "0>/dev/null"])
def test_closed_streams_act_as_empty_ones(redirection):
    code = "import sys; sys.stdin.read(); print(1); print(2, file=sys.stderr); sys.exit(7)"
    assert in_shell("{} " + redirection, "run", "-c", code).returncode == 7


def test_a_closed_pipe_ends_the_code_quietly():
    done = in_shell("set -o pipefail; {} | head -1", "exec", "--timeout", "600", "--", "yes")
    assert outcome(done) == (141, b"y\n", b"")


def test_output_that_cannot_be_written_is_hutchs_failure():
    done = in_shell("{} >/dev/full", "run", "-c", "print(1)")
    assert done.returncode == 125
    assert done.stderr.endswith(b"cannot write the output: No space left on device\n")


@pytest.mark.parametrize(
    ("flag", "value", "code", "status"),
    [
        ("--timeout", "0.2", "import time; time.sleep(600)", 124),
        ("--memory", "32m", "x = b'x' * 2**28", 137),
        ("--cpu-time", "0.2", "while True: pass", None),
        ("--disk", "1m", "open('f', 'wb').write(bytes(2**22))", 1),
    ],
)
def test_the_last_line_names_the_limit_and_its_flag(flag, value, code, status):
    done = cli("run", flag, value, "-c", code)
    last = done.stderr.decode().splitlines()[-1]
    assert last.startswith("hutch: the code ")
    assert value in last
    assert f"raise {flag} " in last
    assert done.returncode == status if status else done.returncode > 128


def test_the_line_about_a_limit_starts_on_its_own_line():
    done = cli("exec", "--timeout", "2", "--", "sh", "-c", "printf half >&2; sleep 600")
    assert done.stderr.startswith(b"half\nhutch: the code timed out")


@pytest.mark.parametrize(("limit", "size"), [(1000, 1000), (1000, 1001), (1000, 10**5), (10, 99)])
def test_a_cap_on_output_gives_what_the_result_holds(limit, size):
    code = f"import sys; sys.stdout.buffer.write(('é0123' * {size}).encode()[:{size}])"
    done = cli("run", "--max-output", str(limit), "-c", code)
    assert done.stdout == hutch.run(code, max_output=limit).stdout_bytes
    assert (b"--max-output" in done.stderr) == (size > limit)


def test_a_policy_that_kills_for_output_lets_no_more_out():
    done = cli("exec", "--policy", "strict", "--", "yes")
    assert 0 < len(done.stdout) <= 64 * 2**10
    assert done.stderr == b"hutch: the code wrote more than 64k of output; " + (
        b"raise --max-output if it needs more\n"
    )


def test_json_takes_the_place_of_the_output():
    code = "import sys; open('a.bin', 'wb').write(b'\\xff'); print(input()); sys.exit('bad')"
    done = cli("run", "--json", "--collect", "*.bin", "-c", code, input="é\n".encode())
    result = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (1, b"")
    assert result.keys() == hutch.run("").to_dict().keys()
    assert (result["status"], result["stdout"], result["stderr"]) == ("error", "é\n", "bad\n")
    assert base64.b64decode(result["files"]["a.bin"]) == b"\xff"


def test_json_keeps_the_exit_status():
    done = cli("exec", "--json", "--timeout", "0.2", "--", "sleep", "600")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (124, "timeout")


def test_files_variables_and_folders_are_let_in(tmp_path):
    (tmp_path / "a.txt").write_text("A")
    (tmp_path / "out").mkdir()
    flags = ["--file", "a.txt", "--file", "a.txt:in/b.txt", "--write", "out:/out"]
    flags += ["--env", "GIVEN=x=y", "--env", "PASSED"]
    script = 'echo "$(cat a.txt in/b.txt) $GIVEN $PASSED [$KEPT]" > /out/seen'
    env = os.environ | {"PASSED": "p", "KEPT": "secret"}
    done = cli("exec", *flags, "--", "sh", "-c", script, cwd=tmp_path, env=env)
    assert outcome(done) == (0, b"", b"")
    assert (tmp_path / "out" / "seen").read_text() == "AA x=y p []\n"


def test_a_project_is_the_workspace(tmp_path):
    cli("run", "--project", ".", "-c", "open('made', 'w')", cwd=tmp_path)
    assert os.listdir(tmp_path) == ["made"]


def test_a_workspace_outlasts_the_process():
    cli("exec", "--workspace", "from-the-cli", "--", "sh", "-c", "echo kept > note")
    assert cli("exec", "--workspace", "from-the-cli", "--", "cat", "note").stdout == b"kept\n"


def test_a_policy_file_is_read_once():
    done = in_shell("{} --policy <(echo 'env = {{A = \"b\"}}') -- printenv A", "exec")
    assert outcome(done) == (0, b"b\n", b"")


@pytest.mark.parametrize(
    ("flags", "loaded"),
    [([], False), (["--preload", "wave"], True), (["--preload", "wave", "--no-warm"], False)],
)
def test_preload_reaches_a_warm_interpreter(flags, loaded):
    done = cli("run", *flags, "-c", "import sys; print('wave' in sys.modules)")
    assert done.stdout == f"{loaded}\n".encode()


@pytest.mark.parametrize("flag", ["--python", "--preload", "--backend"])
def test_what_fails_during_the_head_start_is_still_explained(flag):
    done = cli("run", flag, "no_such_thing", "-c", "print(1)")
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (125, b"", 1)
    assert b"no_such_thing" in done.stderr
    assert b"internal error" not in done.stderr


def test_the_helpers_start_once_and_before_asyncio_is_imported():
    spy = (
        "import sys; from hutch._cli import main\n"
        "def hook(event, _):\n"
        "    if event == 'os.posix_spawn': print('asyncio' in sys.modules, flush=True)\n"
        "sys.addaudithook(hook); main(['run', '-c', 'pass'])"
    )
    done = subprocess.run([sys.executable, "-c", spy], stdin=DEVNULL, capture_output=True)
    assert set(done.stdout.split()) == {b"False"}
