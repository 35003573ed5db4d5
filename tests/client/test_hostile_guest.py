"""The host's side of the channel, against a guest that the test plays."""

import struct

import pytest
from support_guest import EXIT, FILE, Impostor, frame

import hutch
from hutch._client import channel, process
from hutch._wire import framing


def test_honest_answer_gives_a_result():
    guest = Impostor(lambda n: frame(framing.DATA, n, b"hi") + frame(framing.REPLY, n, EXIT))
    with hutch.Sandbox(backend=guest) as box:
        assert box.exec(["true"]).check().stdout == "hi"


NONSENSE = {
    "garbage": lambda n: b"\xff" * 64,
    "huge frame": lambda n: struct.pack("!BII", framing.DATA, n, 2**31),
    "stranger's exchange": lambda n: frame(framing.DATA, n + 7, b"x"),
    "unearned credit": lambda n: frame(framing.CREDIT, n, framing.encode_credit(2**20)),
    "reply that is not JSON": lambda n: frame(framing.REPLY, n, b"{"),
    "exit code as text": lambda n: frame(framing.REPLY, n, EXIT | {"exit_code": "0"}),
    "impossible exit code": lambda n: frame(framing.REPLY, n, EXIT | {"exit_code": 256}),
    "impossible duration": lambda n: frame(framing.REPLY, n, EXIT | {"duration": 10**400}),
    "request": lambda n: frame(framing.REQUEST, n, {"op": "reset"}),
    "notification": lambda n: frame(framing.NOTIFY, n, {"do": "kill"}),
    "last words": lambda n: frame(framing.FAILURE, 0, {"message": "\x1b[2J"}),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_costs_the_sandbox_and_is_a_result(name):
    guest = Impostor(NONSENSE[name])
    box = hutch.Sandbox(backend=guest)
    assert box.exec(["true"]).status == "sandbox_lost"
    assert guest.destroyed.wait(10)
    with pytest.raises(hutch.SandboxClosedError, match="lost"):
        box.exec(["true"])


def test_guest_cannot_claim_that_the_caller_cancelled():
    lie = EXIT | {"exit_code": 1, "evidence": ["cancelled", {}]}
    with hutch.Sandbox(backend=Impostor(lambda n: frame(framing.REPLY, n, lie))) as box:
        assert box.exec(["true"]).status == "error"


def test_guest_that_ignores_its_window_is_cut_off():
    guest = Impostor(lambda n: frame(framing.DATA, n, bytes(framing.CHUNK)) * 200)
    events = hutch.Sandbox(backend=guest).stream(["true"])
    next(events)
    assert guest.destroyed.wait(10)
    *output, last = events
    assert sum(len(event.data) for event in output) <= 2 * framing.WINDOW + framing.WINDOW_OVERRUN
    assert last.result.status == "sandbox_lost"


def test_silent_guest_cannot_outlast_the_timeout(monkeypatch):
    monkeypatch.setattr(process, "_TIME_TO_DIE", 0.1)
    guest = Impostor(lambda n: b"")
    assert hutch.Sandbox(backend=guest).exec(["true"], timeout=0.1).status == "timeout"
    assert guest.destroyed.wait(10)


def test_silent_guest_cannot_hang_a_file_operation(monkeypatch):
    monkeypatch.setattr(channel, "_REPLY_TIMEOUT", 0.1)
    with pytest.raises(hutch.SandboxClosedError, match="stopped answering"):
        hutch.Sandbox(backend=Impostor(lambda n: b"")).files.read_bytes("a")


def test_guest_that_vanishes_is_an_error_and_never_a_result():
    with pytest.raises(hutch.BackendError, match="ended from outside"):
        hutch.Sandbox(backend=Impostor(lambda n: None)).exec(["true"])


def test_file_cannot_be_longer_than_max_file():
    guest = Impostor(lambda n: frame(framing.DATA, n, bytes(2000)) + frame(framing.REPLY, n, {}))
    with pytest.raises(hutch.SandboxClosedError):
        hutch.Sandbox(backend=guest, max_file=1000).files.read_bytes("a")


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{outside}/escaped"])
def test_download_refuses_names_that_leave_the_target(name, tmp_path):
    entries = [FILE | {"type": "directory"}, FILE | {"path": name.format(outside=tmp_path)}]

    def answer(number):
        sent = b"".join(frame(framing.ENTRY, number, entry) for entry in entries)
        return sent + frame(framing.REPLY, number, {})

    with hutch.Sandbox(backend=Impostor(answer)) as box, pytest.raises(hutch.PathError):
        box.files.download("a", tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["target"]
