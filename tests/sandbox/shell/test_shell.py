"""What the conformance checks of the shell leave out: bad input, the caller's side, and races."""

import asyncio
import os
import signal
import threading
import time
import tracemalloc

import pytest

import hutch
from hutch._client.connection import GuestConnection
from hutch._sandbox.shell import bash_script
from hutch.testing._expect import WAIT_TIMEOUT, await_sleeper, eventually, sleepers

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def box():
    with hutch.Sandbox() as box:
        yield box


@pytest.fixture
def shell(box):
    """A shell whose state must outlive the test."""
    with box.shell() as shell:
        shell.run("kept=yes")
        yield shell
        assert shell.run('echo "$kept"').stdout == "yes\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda shell: shell.run("a\0b"), "NUL"),
        (lambda shell: shell.run(None), "must be a list"),
        (lambda shell: shell.run("ls", cwd="/"), "run `cd`"),
        (lambda shell: shell.run("ls", on_stderr=print), "on_stdout"),
        (lambda shell: shell.run("ls", timeuot=1), "did you mean 'timeout'"),
        (lambda shell: shell.start("ls", timeout=-1), "timeout"),
        (lambda shell: shell.write(3), "text or bytes"),
        (lambda shell: shell.resize(0, 80), "rows=0"),
        (lambda shell: shell.resize(24, 2**16), "columns=65536"),
        (lambda shell: shell.wait(), r"call start\(\)"),
    ],
)
def test_bad_input_is_refused(shell, call, message):
    with pytest.raises(hutch.PolicyError, match=message):
        call(shell)


def test_a_sandbox_without_bash_is_refused(box, monkeypatch):
    monkeypatch.setattr(GuestConnection, "shell", "/bin/sh")
    with pytest.raises(hutch.BackendError, match="needs bash"):
        box.shell()


def test_a_list_is_taken_word_for_word(shell):
    assert shell.run(["printf", "%s|", "a b", "$HOME", "'"]).stdout == "a b|$HOME|'|"


def test_a_virtual_environment_can_be_activated(shell, box):
    shell.run("python3 -m venv --without-pip env && source env/bin/activate").check()
    prefix = "python -c 'import sys; print(sys.prefix)'"
    assert shell.run(prefix).stdout == f"{box.workdir}/env\n"
    assert shell.run(f"deactivate; {prefix}").check().stdout != f"{box.workdir}/env\n"


def test_redirections_by_exec_last(shell, box):
    assert shell.run("exec >out 2>err").stdout == ""
    assert shell.run("echo 1; echo 2 >&2").stdout == ""
    shell.run("exec >/dev/tty 2>&1")
    assert (box.files.read_text("out"), box.files.read_text("err")) == ("1\n", "2\n")


def test_tracing_shows_only_the_command(shell):
    shell.run("set -x")
    assert shell.run("true").stdout.lstrip("+") == " true\n"
    shell.run("set +x")


def test_errors_count_lines_from_the_start_of_the_command(shell):
    assert "line 2: syntax error" in shell.run("true\nif then").stdout


def test_ctrl_c_stops_the_command_and_is_raised(shell, box):
    with pytest.raises(KeyboardInterrupt):
        shell.run("echo; sleep 721", on_stdout=lambda _: os.kill(os.getpid(), signal.SIGINT))
    eventually(lambda: sleepers(box, 721) == 0, "it still runs")


def test_a_failing_callback_or_stream_stops_the_command(shell):
    with pytest.raises(ZeroDivisionError):
        shell.run("echo; sleep 99; kept=no", on_stdout=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        shell.run("cat; kept=no", stdin=(str(1 / n) for n in (1, 0)))


def test_a_slow_callback_does_not_cost_the_shell(shell):
    delays = iter([4])
    result = shell.run("yes", timeout=0.3, on_stdout=lambda _: time.sleep(next(delays, 0)))
    assert result.timed_out


def test_interrupts_at_any_moment_leave_the_shell_in_step(box):
    shell = box.shell()  # which a kill at just the wrong moment replaces
    for n in range(150):
        shell.start("true", timeout=WAIT_TIMEOUT)
        shell.interrupt() if n % 2 else shell.kill()
        assert not shell.wait().timed_out
        assert shell.run(f"echo {n}").stdout == f"{n}\n"


def test_wait_leaves_the_command_running(shell):
    shell.start("read -r line")
    assert shell.read(0.01) == ""
    with pytest.raises(TimeoutError):
        shell.wait(0.01)
    shell.kill()
    assert shell.wait().status == "cancelled"


@pytest.mark.parametrize(("job_control", "interrupted"), [("-m", True), ("+m", False)])
def test_sigint_is_not_the_first_try_without_job_control(
    box, monkeypatch, job_control, interrupted
):
    shell = box.shell()
    shell.run(f"set {job_control}; X=1").check()
    process, sent = shell._core._bash.process, []
    send = type(process).signal
    monkeypatch.setattr(type(process), "signal", lambda *args: (sent.append(args[1]), send(*args)))
    assert shell.run("sleep 99; X=2", timeout=0.1).timed_out
    assert (sent[sent.index(signal.SIGURG) + 1] == signal.SIGINT) == interrupted
    assert shell.run("echo $X").stdout == "1\n"


def test_a_shell_that_will_not_give_up_is_replaced_and_its_earlier_jobs_live(box):
    shell = box.shell()
    shell.run("sleep 722 &")
    stubborn = "trap '' INT URG; setsid sleep 723 & while :; do :; done"
    assert shell.run(stubborn, timeout=1).timed_out
    assert shell.run("echo new").stdout == "new\n"
    assert (sleepers(box, 722), sleepers(box, 723)) == (1, 0)


@pytest.mark.parametrize(
    "abuse",
    [
        'for fd in {3..63}; do eval "exec $fd>&-"; done',
        "for fd in {3..63}; do head -c 3000000 /dev/urandom >&$fd; done",
        "for fd in {3..63}; do printf 'restarting\\nidle 1 999\\n' >&$fd; done",
        "(sleep 0.05; kill -9 $$) & wait",
        "set -t -o vi",
    ],
)
def test_meddling_with_the_shell_gives_a_result(box, abuse):
    shell = box.shell()
    assert not shell.run(abuse, timeout=WAIT_TIMEOUT).timed_out
    assert shell.run("echo on").stdout == "on\n"


@pytest.mark.parametrize("options", [{"policy": "strict"}, {"open_files": 32}])
def test_it_works_under_tight_limits(options):
    with hutch.Sandbox(**options) as box:
        shell = box.shell()
        assert shell.run("set -eu; x=1; echo $nope").exit_code == 1
        assert shell.run("echo $x; cat", stdin="2").stdout == "1\n2"


def test_a_full_disk_is_the_status_of_the_command_that_failed_on_it():
    with hutch.Sandbox(disk="1m") as box:
        shell = box.shell()
        assert shell.run("head -c 2000000 /dev/zero >big").status == "disk_limit"
        assert shell.run("rm big; false").status == "error"


def test_a_forgotten_shell_ends_and_its_jobs_run_on(box):
    pid = box.shell().run("sleep 724 & echo $$").stdout.strip()
    eventually(lambda: not box.exec(f"kill -0 {pid}").ok, "bash lives on")
    await_sleeper(box, 724)


def test_closing_the_sandbox_ends_a_waiting_run(box):
    closer = threading.Thread(target=box.close)
    with pytest.raises(hutch.SandboxClosedError):
        box.shell().run("echo; sleep 99", on_stdout=lambda _: closer.start())
    closer.join()


def test_another_task_can_answer_a_prompt():
    async def main():
        async with hutch.AsyncSandbox() as box:
            shell = await box.shell()
            result, _ = await asyncio.gather(shell.run("head -n 1"), shell.write("typed\n"))
            return result.stdout

    assert asyncio.run(main()) == "typed\n"


def test_a_shell_that_started_over_the_disk_limit_writes_once_there_is_room():
    with hutch.Sandbox(disk="257m") as box:
        box.exec("head -c 260M /dev/zero > big")
        assert box.usage().disk > 257 * 2**20
        shell = box.shell()
        shell.run("rm big").check()
        assert shell.run("echo hi > small; cat small").check().stdout == "hi\n"


def test_bash_heeds_the_signal_to_give_up_only_while_a_command_runs(box, shell):
    """On a busy host it is sent again, and would break into the reading of the next line."""

    def is_caught(status):
        return bool(int(status.split()[-1], 16) >> (bash_script.ABORT - 1) & 1)

    ask = f"grep SigCgt /proc/{shell.run('echo $$').stdout.strip()}/status"
    assert is_caught(shell.run(ask).stdout)
    assert not is_caught(box.exec(ask).stdout)
    assert shell.run("yes", max_output=100, on_output_limit="kill").status == "output_limit"
    assert not is_caught(box.exec(ask).stdout)


@pytest.mark.parametrize("line", ["é" * 49, "'" * 99], ids=["not ASCII", "quotes"])
def test_a_large_here_document_costs_little_more_than_its_size(line):
    body = f"{line}\n" * 40_000
    with hutch.Sandbox(memory="96m") as box, box.shell() as shell:
        tracemalloc.start()
        try:
            shell.run(f"cat > file <<'END'\n{body}END", timeout=100).check()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert box.files.read_text("file") == body
    assert peak < 48 * 2**20


def test_a_bash_that_is_too_old_is_refused_by_its_version():
    files = {"pretend": "BASH_VERSION='3.2.57(1)-release'"}
    with hutch.Sandbox(files=files, env={"BASH_ENV": "pretend"}) as box:
        with pytest.raises(hutch.BackendError, match=r"needs bash 4\.2 or later.*3\.2\.57.*exec"):
            box.shell()
        assert box.exec("false").status == "error"


def test_bash_4_keeps_its_state_when_a_command_is_given_up(monkeypatch):
    prefix = os.environ.get("HUTCH_TEST_OLD_BASH") or pytest.skip("HUTCH_TEST_OLD_BASH is not set")
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    with hutch.Sandbox() as box, box.shell() as shell:
        assert shell.run("kept=1; cd /tmp; echo $BASH_VERSINFO").stdout == "4\n"
        # It restarts, and describes its state in a subshell. Hold it there, as a busy host may.
        shell.run("set -T; trap '[[ $BASHPID == $$ || $slow ]] || { slow=1; sleep 0.6; }' DEBUG")
        assert shell.run("sleep 99", timeout=0.3).status == "timeout"
        assert shell.run("set -e; (exit 7); echo on").exit_code == 7
        assert shell.run("echo $kept $PWD").stdout == "1 /tmp\n"


@pytest.mark.parametrize("stop", [hutch.Shell.kill, hutch.Shell.interrupt])
def test_a_command_that_is_stopped_at_any_moment_of_a_restart_costs_no_state(shell, stop):
    restarts = "set -e; echo ${nope?}"
    announce = "set -T; trap '[[ $BASHPID == $$ ]] || { trap - DEBUG; echo now >/dev/tty; }' DEBUG"
    shell.run("for n in {1..300}; do printf -v filler$n x; done")
    whole = shell.run(restarts).duration
    for step in range(60):
        shell.start(f"{announce}; {restarts}")
        assert any("now" in text for text in iter(shell.read, ""))
        time.sleep(whole * step / 60)
        stop(shell)
        assert not shell.wait(WAIT_TIMEOUT).ok
        assert shell.run("set +e; echo $kept").stdout == "yes\n"
    assert "ignored" not in shell.run("sh -c 'kill -INT $$; echo ignored'").stdout
