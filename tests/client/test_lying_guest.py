"""Fuzzing the host: a guest that plays its part, but for a few lies."""

import contextlib
import errno
import json
import logging
import os
import queue
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, event, given, settings, strategies as st
from support_guest import Actor, frame

import hutch
from hutch._client import channel, process
from hutch._runtime import event_loop, pause_aware_timer
from hutch._sandbox.interpreter import running_cell
from hutch._sandbox.shell import bash, running_command, session, stdin
from hutch._wire import framing
from hutch.testing._expect import WAIT_TIMEOUT, eventually

SHORT = 0.02 if settings().derandomize else 0.1  # a long run can afford to miss fewer lies
DEADLINES = {
    pause_aware_timer: ["GRACE"],
    channel: ["_REPLY_TIMEOUT"],
    process: ["_TIME_TO_DIE"],
    running_cell: ["_TIME_TO_START", "_TIME_TO_STOP"],
    session: ["_READY_TIMEOUT"],
    bash: ["_QUERY_INTERVAL", "_TIME_TO_END"],
    stdin: ["_TIME_TO_START"],
    running_command: ["_ABORT_TIMEOUT"],
}


def command(box, folder):
    return [box.exec("true", stdin="hi", cpu_time=5), box.run("1", collect="**")]


def spawned(box, folder):
    child = box.spawn("cat")
    child.write("hi")
    child.read(SHORT)
    child.kill()
    return [child.wait(), box.usage()]


def functions(box, folder):
    return [box.run("from host import add"), box.exec("true")]


def interpreter(box, folder):
    python = box.interpreter()
    cells = [python.run("1", cpu_time=5), python.run("raise"), box.interpreter("node").run("1")]
    python.restart()
    return [*cells, cells[0].json()]


def terminal(box, folder):
    with box.shell() as shell:
        return [shell.run("true", cpu_time=5), shell.run("cat", stdin=[])]


def files(box, folder):
    box.files.write("a", "hi")
    box.files.move("a", "b")
    found = [box.files.exists("missing"), box.files.stat("a"), box.files.read_text("a")]
    return [*found, *box.files.list(recursive=True)]


def download(box, folder):
    return box.files.download(".", folder / "target")


def snapshot(box, folder):
    return box.snapshot(folder / "target")


def port(box, folder):
    return [box.expose(80)]


RUNS = (command, spawned, functions, interpreter, terminal)
USES = (*RUNS, files, download, snapshot, port)


def attempt(use, guest, timeout):
    """The values, or the exception. A call that hangs fails the test, and not the whole run."""
    outcome = queue.SimpleQueue()

    def work(folder):
        offered = {"add": lambda a, b: a + b} if use in (functions, interpreter) else None
        try:
            with hutch.Sandbox(
                backend=guest, timeout=timeout, functions=offered, on_event=repr
            ) as box:
                values = use(box, folder)
        except BaseException as error:
            values = error
        outcome.put(values)

    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "folder")).mkdir()
        threading.Thread(target=work, args=[folder], daemon=True).start()
        try:
            values = outcome.get(timeout=WAIT_TIMEOUT)
        except queue.Empty:
            pytest.fail("it hangs")
        assert os.listdir(top) == ["folder"]
        assert os.listdir(folder) in ([], ["target"])
        return values


@cache
def honest_lines(use):
    attempt(use, guest := Actor(), WAIT_TIMEOUT)
    return guest.said


class Lie(NamedTuple):
    at: int
    how: str
    what: object
    lasting: bool = False
    """Whether every later line of the same kind gets it too."""


class Liar(Actor):
    def __init__(self, lies):
        super().__init__()
        self._lies = lies
        self._silent = False

    def deliver(self, line):
        now, times = len(self.said) - 1, 1
        for at, how, what, lasting in self._lies:
            if at != now and not (lasting and at < now and self.said[at].kind == line.kind):
                continue
            if how == "field" and isinstance(line.body, dict):
                line = line._replace(body=line.body | dict([what]))
            elif how == "instead":
                line = line._replace(kind=what[0], body=what[1])
            elif how == "number":
                line = line._replace(number=what)
            elif how == "times":
                times = what
            elif how == "before":
                yield frame(what[0], line.number, what[1])
            elif how == "bytes":
                yield what
            elif how == "silence":
                self._silent = True
        if not self._silent:
            yield frame(*line) * times


EDGES = [-1, 0, 1, 255, 256, 2**16, 2**31, 2**40, 2**63 - 1, 2**63, -(2**63), 10**400]
numbers = st.sampled_from(EDGES) | st.integers() | st.floats()
NAMES = ["", ".", "..", "a", "b", "c", "\0", "\ud800", "\udc80", "\x1b[2J\n", "é" * 200]
WORDS = ["file", "directory", "symlink", "other", "ready", "began", "done", "output", "image/png"]
texts = (
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join)
    | st.sampled_from([*WORDS, "[" * 5000, "NaN", "a/" * 300 + "a"])
    | st.text(max_size=8)
)
keys = st.sampled_from(["name", "message", "traceback", "a", "b"]) | texts
anything = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)
failures = st.fixed_dictionaries(
    {"errno": st.sampled_from([None, -1, 0, *errno.errorcode]), "message": texts, "path": texts}
)
answers = st.builds(
    "{} {}{}\n".format,
    st.sampled_from(["started", "idle"]),
    st.integers(0, 5),
    st.sampled_from(["", " 0", " 1", " 999"]),
).map(str.encode) | st.just(b"restarting\n")
frames = (
    st.tuples(st.just(framing.FAILURE), failures)
    | st.tuples(st.integers(0, framing.END + 1), st.binary(max_size=12))
    | st.tuples(st.just(framing.SIDE), answers)
    | st.tuples(st.just(framing.CREDIT), st.integers(0, 2**32 - 1).map(framing.encode_credit))
)


@st.composite
def lies(draw, lines):
    at = draw(st.integers(0, len(lines) - 1))
    others = frames | st.sampled_from(lines).map(lambda line: (line.kind, line.body))
    ways = {
        "instead": others,
        "before": others,
        "number": st.integers(0, 9),
        "times": st.sampled_from([0, 2, 100]),
        "bytes": st.binary(max_size=20) | st.none(),
        "silence": st.none(),
    }
    if isinstance(body := lines[at].body, dict) and body and draw(st.integers(0, 3)):
        name = draw(st.sampled_from(sorted(body)))
        alike = {int: numbers, bool: st.booleans(), str: texts, type(None): texts | numbers}
        value = draw(alike.get(type(body[name]), anything) | anything)
        return Lie(at, "field", (name, value), draw(st.booleans()))
    how = draw(st.sampled_from(list(ways)))
    return Lie(at, how, draw(ways[how]), draw(st.booleans()))


def assert_sound(value):
    """It can be shown and stored, and its figures are possible."""
    repr(value).encode()
    if isinstance(value, hutch.Result):
        json.dumps(value.to_dict() | {"files": 0, "files_skipped": 0}, ensure_ascii=False).encode()
        figures = (value.duration, value.usage.cpu_time or 0, value.usage.peak_memory or 0)
        assert all(0 <= figure <= 2**63 for figure in figures)
        assert 0 <= value.exit_code <= 255
        assert not any("\0" in os.fsdecode(os.fsencode(path)) for path in value.files)
        with contextlib.suppress(hutch.CommandError):
            value.check()
    elif isinstance(value, hutch.Entry):
        assert b"\0" not in os.fsencode(value.path)
        assert value.size >= 0


@pytest.fixture
def hasty(monkeypatch):
    """On a busy machine a sandbox may then be lost without a lie, which does no harm here."""
    for use in USES:
        honest_lines(use)
    for module, names in DEADLINES.items():
        for name in names:
            monkeypatch.setattr(module, name, SHORT)


@pytest.mark.parametrize("use", USES)
def test_an_honest_actor_passes_for_a_guest(use):
    values = attempt(use, Actor(), WAIT_TIMEOUT)
    assert isinstance(values, list), values
    results = [value for value in values if isinstance(value, hutch.Result)]
    assert {result.stdout for result in results} == ({"hi"} if use in RUNS else set())


@pytest.mark.fuzz
@pytest.mark.parametrize("use", USES)
@settings(
    max_examples=settings().max_examples // 4,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_lies_cost_no_more_than_the_sandbox(hasty, caplog, use, data):
    told = data.draw(st.lists(lies(honest_lines(use)), min_size=1, max_size=3))
    caplog.set_level(logging.DEBUG, "hutch")
    caplog.clear()
    tasks = set(event_loop._runner.value.tasks)

    values = attempt(use, guest := Liar(told), 2 * SHORT)

    first = min(lie.at for lie in told)
    event("a lie was told" if len(guest.said) > first else "it ended before the first lie")
    if isinstance(values, BaseException):
        if not isinstance(values, hutch.HutchError if use in RUNS else hutch.HutchError | OSError):
            raise values
        assert str(values).replace("\n", "").isprintable()
    else:
        for value in values:
            assert_sound(value)
    assert guest.destroyed.wait(WAIT_TIMEOUT)
    eventually(
        lambda: set(event_loop._runner.value.tasks) <= tasks, "work goes on for a closed sandbox"
    )
    for record in caplog.records:
        assert record.levelno < logging.ERROR, record.getMessage()
        if record.msg.startswith("background work failed") and use in RUNS:
            last_raised = record.args[0].partition("\nCaused by:")[0].splitlines()[-1]
            assert last_raised in ("GuestLost", *hutch.__all__)
