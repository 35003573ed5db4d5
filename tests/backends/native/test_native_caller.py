"""hutch as a guest in the caller's process: whatever that does, and however it ends."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from native_callers import descendants, is_running, need, output

import hutch
from hutch.testing._expect import eventually

pytest_plugins = ["native_callers"]
pytestmark = pytest.mark.usefixtures("native")


def named(pid, name):
    """The processes below `pid` that run this program."""
    found = []
    for each in descendants(pid):
        try:
            found += [each] * (Path(f"/proc/{each}/comm").read_text() == f"{name}\n")
        except OSError:
            continue
    return found


def claims_of(pid):
    """The cgroups and scratch folders that a caller and its helpers hold."""
    paths = set()
    for each in (pid, *descendants(pid)[:1]):
        for link in Path(f"/proc/{each}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # it has been closed since
                paths.add(link.readlink())
    return {path for path in paths if path.name.startswith("hutch-") and path.is_dir()}


def await_end(pids):
    assert pids
    eventually(lambda: not any(map(is_running, pids)), "processes are left")


def test_the_blocking_api_works_inside_a_running_loop():
    async def main():
        return output("print(1)")

    assert asyncio.run(main()) == "1\n"


def test_many_threads_get_their_own_results():
    with ThreadPoolExecutor(16) as threads:
        printed = list(threads.map(lambda n: output(f"print({n})"), range(64)))
    assert printed == [f"{n}\n" for n in range(64)]


def test_a_sandbox_outlives_the_thread_that_started_it(own_caller):
    program = """
        import threading
        box = hutch.Sandbox()
        thread = threading.Thread(target=box.exec, args=["touch a"])
        thread.start(), thread.join()
        print(box.exec("ls").stdout, end="")
    """
    assert own_caller.do(program) == "a\n"


def test_both_sides_of_a_fork_keep_working(caller):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with hutch.Sandbox(files={"a": "kept"}) as box:
            hutch.run("")
            if os.fork() == 0:
                print(hutch.run("print('child')").stdout, end="")
                sys.exit()  # through the `with`, which must leave the parent's sandbox alone
            assert os.wait()[1] == 0
            print(box.exec("cat a").stdout, hutch.run("print('parent')").stdout, end="")
    """
    assert caller.do(program) == "child\nkept parent\n"


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_does_not_keep_a_sandbox_alive(own_caller, fork):
    program = f"""
        import ctypes
        box = hutch.Sandbox()
        sleeper = box.spawn(["sleep", "100"])
        if {fork}() == 0:
            os.read(0, 1)
            os._exit(0)
        print(flush=True)
        time.sleep(100)
    """
    with own_caller.start(program) as process:
        process.stdout.readline()
        eventually(lambda: named(process.pid, "sleep"), "the command did not start")
        sleepers = named(process.pid, "sleep")
        process.kill()
        await_end(sleepers)


def test_no_signal_handler_is_installed(own_caller):
    program = """
        import signal
        def settings():
            handlers = list(map(signal.getsignal, signal.valid_signals()))
            return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1)
        before = settings()
        with hutch.Sandbox() as box:
            box.exec("true"), hutch.run("")
            assert settings() == before
    """
    own_caller.do(program)


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_nothing_outlives_the_caller(caller, ending):
    program = """
        box = hutch.Sandbox(disk="1g", files={"a": ""})
        sleeper = box.spawn("trap '' TERM HUP; setsid sleep 100 & sleep 100")
        print(flush=True)
        input()
    """
    with caller.start(program) as process:
        process.stdout.readline()
        eventually(lambda: len(named(process.pid, "sleep")) == 2, "the command did not start")
        processes, claims = descendants(process.pid), claims_of(process.pid)
        assert any(path.parent.name == "scratch" for path in claims)
        if ending == "SIGKILL":
            process.kill()
        assert process.communicate("\n", timeout=20) == ("", "")
    await_end(processes)
    assert not [path for path in claims if path.exists()]


@pytest.mark.parametrize("call", ["hutch.run(code, 'bash', timeout=100)", "box.exec(code)"])
def test_ctrl_c_stops_the_code_and_is_raised(own_caller, call):
    program = f"""
        box, code = hutch.Sandbox(timeout=100), "sleep 100"
        try:
            {call}
        except KeyboardInterrupt:
            print(box.exec("echo usable").stdout, end="", flush=True)
        input()
    """
    with own_caller.start(program, start_new_session=True) as process:
        eventually(lambda: named(process.pid, "sleep"), "the command did not start")
        sleepers = named(process.pid, "sleep")
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.stdout.readline() == "usable\n"
        await_end(sleepers)
        process.communicate("\n")


def test_a_killed_template_is_an_exception_and_is_replaced(caller):
    program = """
        try:
            print(hutch.run("sleep 100", "bash", timeout=20).status)
        except hutch.BackendError:
            print("BackendError")
        print(hutch.run("print(1)").stdout, end="")
    """
    with caller.start(program) as process:
        eventually(lambda: named(process.pid, "sleep"), "the command did not start")
        processes = descendants(process.pid)
        os.kill(processes[1], signal.SIGKILL)  # the first is the broker
        assert process.communicate(timeout=60) == ("BackendError\n1\n", "")
    await_end(processes)


def test_a_killed_broker_is_replaced(own_caller):
    program = """
        print(hutch.run("print(1)").stdout, end="", flush=True)
        input()
        print(hutch.run("print(2)", write=["."]).stdout, end="")
    """
    with own_caller.start(program) as process:
        assert process.stdout.readline() == "1\n"
        processes = descendants(process.pid)
        os.kill(processes[0], signal.SIGKILL)
        assert process.communicate("\n", timeout=60) == ("2\n", "")
    await_end(processes)


def test_hundreds_of_runs_leak_nothing(caller):
    program = """
        def work():
            for _ in range(25):
                hutch.run("print(1)").check()
            hutch.run("sleep 9", "bash", timeout=0.05)
            hutch.run("", write=["."], disk="1g").check()
            with hutch.Sandbox() as box:
                box.spawn("sleep 9")
        for rounds in (1, 8):
            for _ in range(rounds):
                work()
            time.sleep(2 if rounds == 1 else 0)  # the first count should include the spares
            print(flush=True)
            input()
    """

    def census():
        processes = descendants(process.pid)
        helpers = [process.pid, *processes[:2]]
        return [
            len(processes),
            *(len(os.listdir(f"/proc/{pid}/{part}")) for pid in helpers for part in ("fd", "task")),
            sum(1 for claim in claims_of(process.pid) for _ in os.walk(claim)),
        ]

    with caller.start(program) as process:
        assert process.stdout.readline()
        early = census()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline()
        # Spares come and go, but by fewer than the eight rounds would leak.
        spares = [7, 7, 2, 0, 0, 0, 0, 7]
        eventually(
            lambda: all(b <= a + more for a, b, more in zip(early, census(), spares, strict=True)),
            f"more is held than the {early} after one round",
        )
        process.communicate("\n")


def test_blocked_user_namespaces_are_explained(own_caller):
    program = """
        with open("/proc/sys/user/max_user_namespaces", "w") as limit:  # of this namespace alone
            limit.write("0")
        try:
            hutch.run("", backend="native")
        except hutch.BackendUnavailableError as error:
            print(error)
    """
    said = own_caller.do(program, through=[need("unshare"), "--user", "--map-root-user"])
    assert "sysctl -w user.max_user_namespaces=" in said


def test_a_caller_may_have_closed_its_standard_streams(caller):
    program = """
        report = os.dup(1)
        os.closerange(0, 3)
        printed = [hutch.run("print(input())", stdin="a").stdout for _ in range(3)]
        os.write(report, "".join(printed).encode())
        os._exit(0)
    """
    assert caller.do(program) == "a\n" * 3


def test_a_caller_may_ignore_sigchld(caller):
    program = """
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(hutch.run("raise SystemExit(3)", write=["."]).exit_code)
        print(hutch.run("(exit 4); exit $?", "bash", python=sys.executable).exit_code)
    """
    assert caller.do(program) == "3\n4\n"


def test_a_caller_may_have_a_strict_umask_and_no_working_folder(caller):
    program = """
        os.umask(0o077), os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        print(hutch.run("umask; touch a", "bash", disk="1g").check().stdout, end="")
    """
    assert caller.do(program) == "0022\n"


def test_code_of_16_mib_runs_and_more_is_refused():
    code = "print(1)\n".ljust(16 * 2**20, "#")
    assert hutch.run(code).stdout == "1\n"
    with pytest.raises(hutch.PolicyError, match="16 MiB"):
        hutch.run(code + "#")
