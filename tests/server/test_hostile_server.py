"""`hutch.Remote` against a server that lies. Whatever it says, the caller gets hutch's errors."""

import random
import threading
from contextlib import contextmanager, suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import hutch
from hutch._backends.remote import client, messages, process, serialization
from hutch._client.replies import checked, entry
from hutch._wire import framing

OPENED = {"workdir": "/workspace", "tmpdir": "/tmp", "shell": "sh", "policy": {}}
EXIT = {"exit_code": 0, "duration": 1, "usage": {}, "evidence": [], "also_met": [], "alive": True}
ENTRY = {"path": "a", "type": "file", "size": 1, "version": ""}
HONEST = {
    "hello": [(framing.REPLY, {"isolation": "vm", "workers": 1})],
    "check": [(framing.REPLY, {"gaps": {}})],
    "open": [(framing.ENTRY, OPENED)],
    "start": [(framing.ENTRY, {}), (framing.DATA, b"out"), (framing.REPLY, EXIT)],
}


@contextmanager
def server_that_says(**script):
    """Each request is answered with the frames given for its operation."""

    def attend(websocket):
        def send(kind, number, payload):
            outbox = framing.Outbox()
            encoded = payload if isinstance(payload, bytes) else framing.encode(payload)
            outbox.put(kind, number, encoded, urgent=False)
            websocket.send(b"".join(outbox.peek()))

        decoder = framing.Decoder(framing.MAX_REQUEST)
        with suppress(ConnectionClosed):
            for message in websocket:
                for kind, number, payload in decoder.feed(message):
                    if kind == framing.REQUEST:
                        for answer, content in (HONEST | script)[framing.decode(payload)["op"]]:
                            send(answer, number, content)
                    elif kind == framing.NOTIFY and framing.decode(payload)["do"] == "close":
                        send(framing.FAILURE, number, {"type": "SandboxClosedError"})

    with serve(attend, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield hutch.Remote(f"http://127.0.0.1:{server.socket.getsockname()[1]}")


def test_the_fake_server_can_complete_a_run():
    with server_that_says() as remote:
        assert hutch.run("", backend=remote).stdout == "out"


@pytest.mark.parametrize(
    "script",
    [
        {"hello": [(framing.REPLY, {"isolation": "perfect", "workers": 1})]},
        {"hello": [(framing.REPLY, b"[" * 100_000)]},
        {"check": [(framing.REPLY, {"gaps": {"memory": 1}})]},
        {"check": [(framing.REPLY, {"gaps": {}, "costly": [{}] * 140_000})]},
        {"open": [(framing.REPLY, OPENED)]},
        {"open": [(framing.ENTRY, OPENED | {"policy": {"timeout": -1}})]},
        {"open": [(framing.ENTRY, OPENED | {"workdir": 1})]},
        {"start": [(framing.ENTRY, {}), (framing.REPLY, EXIT | {"exit_code": 256})]},
        {"start": [(framing.ENTRY, {}), (framing.REPLY, EXIT | {"usage": None})]},
        {"start": [(framing.ENTRY, {}), (framing.REQUEST, {"op": "read"})]},
        {"start": [(framing.ENTRY, {}), (framing.CREDIT, framing.encode_credit(2**30))]},
        {"start": [(framing.ENTRY, {}), (framing.DATA, bytes(2**20))]},
        {"start": [(framing.FAILURE, {"type": "SystemExit", "message": "\x1b[2J" * 5000})]},
    ],
)
def test_nonsense_is_an_error_and_never_a_result(script):
    with server_that_says(**script) as remote, pytest.raises(hutch.HutchError) as caught:
        hutch.run("", backend=remote)
    assert type(caught.value) in (hutch.BackendError, hutch.BackendUnavailableError)
    assert "\x1b" not in str(caught.value) and len(str(caught.value)) < 10_000


def endless_output():
    yield framing.ENTRY, {}
    while True:
        yield framing.DATA, bytes(framing.CHUNK)


@pytest.mark.parametrize("frames", [lambda: [(framing.ENTRY, {})], endless_output])
def test_a_command_that_never_ends_is_given_up(frames, monkeypatch):
    monkeypatch.setattr(process, "_TIME_TO_END", 0.01)
    monkeypatch.setattr(process, "_OVERDUE_POLL", 0.01)
    with server_that_says(start=frames()) as remote, pytest.raises(hutch.BackendError):
        hutch.run("", backend=remote, timeout=0.01)


def test_a_silent_server_is_given_up(monkeypatch):
    monkeypatch.setattr(client, "_TIME_TO_CONNECT", 0.2)
    with (
        server_that_says(hello=[]) as remote,
        pytest.raises(hutch.BackendUnavailableError, match="does not answer"),
    ):
        hutch.run("", backend=remote)


def test_a_file_cannot_be_larger_than_was_allowed():
    with (
        server_that_says(read=[(framing.DATA, bytes(101)), (framing.REPLY, {})]) as remote,
        pytest.raises(hutch.BackendError, match="more than the file"),
    ):
        hutch.Sandbox(backend=remote, max_file=100).files.read_bytes("a")


def test_a_download_cannot_leave_its_target(tmp_path):
    folder = ENTRY | {"path": "", "type": "directory"}
    pack = [
        (framing.ENTRY, folder),
        (framing.ENTRY, ENTRY | {"path": "../out"}),
        (framing.DATA, b"x"),
    ]
    with server_that_says(pack=[*pack, (framing.REPLY, {})]) as remote, suppress(hutch.HutchError):
        hutch.Sandbox(backend=remote).files.download(".", tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda reply: serialization.read_exit(checked(messages.Exited, reply)), EXIT),
        (entry, ENTRY | {"mode": 1, "mtime": 1, "target": None, "twin": None}),
        (serialization.read_error, {"type": "OSError", "message": "", "errno": 2, "path": "a"}),
        (
            serialization.read_event,
            {"kind": "NetworkAllowed", "host": "a", "port": 1, "secrets": ["A"]},
        ),
        (
            lambda reply: serialization.read_unsupported(checked(messages.Checked, reply)),
            {"gaps": {"cpus": "no"}},
        ),
        (
            lambda reply: serialization.read_policy(checked(messages.Opened, reply)["policy"]),
            OPENED | {"policy": serialization.write_policy(hutch.Policy())},
        ),
    ],
)
def test_a_garbled_reply_is_read_or_refused(read, message):
    rng = random.Random(9)
    junk = [None, True, -1, 2**70, float("inf"), "", "\0\ud800", [], [[]], [{}], {}, {"a": []}]

    def garble(value):
        if not isinstance(value, dict) or not value or rng.random() < 0.1:
            return rng.choice(junk)
        name = rng.choice(list(value))
        return value | {name: garble(value[name])}

    refused = 0
    for _ in range(500):
        try:
            read(garbled if isinstance(garbled := garble(message), dict) else {})
        except framing.ProtocolError:
            refused += 1
    assert refused
