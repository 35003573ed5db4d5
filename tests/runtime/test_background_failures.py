"""A failure that no caller is there to get is a warning, with its traceback and no message."""

import asyncio
import errno
import gc
import logging
import subprocess
import sys

import pytest

import hutch
from hutch._launch.forked.forked_guest import ForkedLaunch
from hutch._runtime import event_loop, tracebacks
from hutch.testing._expect import eventually

pytestmark = pytest.mark.usefixtures("native")

SECRET = "hush"


@pytest.fixture
def warnings(caplog):
    gc.collect()  # of what earlier tests left
    caplog.clear()
    caplog.set_level(logging.DEBUG)
    yield lambda: [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert [each for each in caplog.get_records("call") if SECRET in repr(vars(each))] == []


@pytest.fixture
def failing_teardown(monkeypatch):
    """For the sandboxes whose memory is 77 MiB."""
    destroy = ForkedLaunch.destroy

    async def destroy_and_fail(launch):
        await destroy(launch)
        if launch.limits.memory == 77 * 2**20:
            raise OSError(errno.EBUSY, SECRET, SECRET)

    monkeypatch.setattr(ForkedLaunch, "destroy", destroy_and_fail)


NOT_KEPT = {"memory": "77m", "isolation": "process"}


def spoil_slots():
    """Each is destroyed, since its network was used. That must not fail the next run."""
    code = "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', 9))"
    for _ in range(4):
        hutch.run(code, memory="77m").check()


def forget():
    hutch.Sandbox(memory="77m").start()


def expire():
    box = hutch.Sandbox(memory="77m", ttl=0.01)
    box.start()
    return box


def release():
    with hutch.Pool(1, memory="77m") as pool, pool.sandbox():
        return pool


@pytest.mark.parametrize(
    "use",
    [
        lambda: hutch.run("", **NOT_KEPT),
        lambda: hutch.judge("", [hutch.Case(stdin="", expected="")], **NOT_KEPT),
        spoil_slots,
        forget,
        expire,
        release,
    ],
    ids=["run", "judge", "slot", "forgotten", "expired", "pooled"],
)
def test_a_teardown_that_fails_in_the_background_is_a_warning(failing_teardown, warnings, use):
    _kept = use()
    eventually(warnings, "nothing was logged")
    assert "in destroy_and_fail" in warnings()[0]
    assert "OSError: Device or resource busy" in warnings()[0]


def test_a_teardown_that_fails_in_close_is_raised(failing_teardown, warnings):
    with pytest.raises(OSError, match=SECRET), hutch.Sandbox(memory="77m"):
        pass
    gc.collect()
    assert warnings() == []


def test_a_teardown_that_fails_in_a_cancelled_call_is_a_warning(failing_teardown, warnings):
    async def main():
        options = {"workspace": "failing", "memory": "77m", "on_stdout": lambda _: task.cancel()}
        task = asyncio.create_task(hutch.arun("print(flush=True)\nwhile True: pass", **options))
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert "in destroy_and_fail" in warnings()[0]


def test_a_failure_that_nobody_asks_for_is_a_warning_and_one_that_is_raised_is_not(warnings):
    def callback(text):
        raise ValueError(text)

    with hutch.Sandbox() as box:
        with pytest.raises(ValueError, match=SECRET):
            box.spawn(f"echo {SECRET}", on_stdout=callback).wait()
        box.spawn("sleep 600")  # which ends with its sandbox, as it should
        ignored = box.spawn(f"echo {SECRET}", on_stdout=callback)
        eventually(ignored._core.task.done, "it did not end")
        del ignored
    eventually(lambda: [gc.collect(), *warnings()][1:], "nothing was logged")
    (warning,) = warnings()
    assert "in callback" in warning and "ValueError" in warning


def test_a_failure_in_a_callback_of_the_loop_is_logged_without_its_arguments(warnings):
    event_loop.call_soon(lambda text: int(text), SECRET)
    eventually(warnings, "nothing was logged")
    assert "int(text)" in warnings()[0]


def test_a_traceback_names_every_cause_once():
    inner, outer = KeyError(SECRET), ValueError(SECRET)
    inner.__context__, outer.__cause__ = outer, ExceptionGroup(SECRET, [inner, OSError(SECRET)])
    lines = tracebacks.without_messages(outer).splitlines()
    names = [line for line in lines if not line.endswith(":")]
    assert names == ["ValueError", "ExceptionGroup", "KeyError", "OSError"]


def test_a_policy_that_is_refused_at_the_start_logs_nothing(native):
    program = """
import contextlib, hutch
for _ in range(2):
    with contextlib.suppress(hutch.PolicyError):
        hutch.run("", workdir="/etc")
hutch.run("import time; time.sleep(0.3)")  # during which spares of that shape are tried
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
