"""Ports and copies, against a guest that the test plays."""

import contextlib
import os
import socket
import tarfile

import pytest
from support_guest import FILE, Impostor, frame

import hutch
from hutch._client import streams
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import wait_for
from hutch._wire import framing

READY = {"port": 80}
NONSENSE = {
    "a reply too soon": lambda n: frame(framing.REPLY, n, {}),
    "data too soon": lambda n: frame(framing.DATA, n, b"x"),
    "no port": lambda n: frame(framing.ENTRY, n, {}),
    "an impossible port": lambda n: frame(framing.ENTRY, n, {"port": 2**16}),
    "another kind of frame": lambda n: (
        frame(framing.ENTRY, n, READY) + frame(framing.STDERR, n, b"x")
    ),
    "a flood": lambda n: (
        frame(framing.ENTRY, n, READY) + frame(framing.DATA, n, bytes(framing.CHUNK)) * 12
    ),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_on_a_stream_costs_the_sandbox(name):
    guest = Impostor(NONSENSE[name])
    box = hutch.Sandbox(backend=guest)

    async def hold_open():
        async with box._core.use() as connection, connection.connect(80) as sock:
            with sock:
                await event_loop.in_thread(guest.destroyed.wait, 10)

    with contextlib.suppress(hutch.SandboxClosedError):
        wait_for(hold_open())
    assert guest.destroyed.wait(10)
    with pytest.raises(hutch.SandboxClosedError, match="lost"):
        box.start()


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_only_a_listening_tcp_socket_is_borrowed(family, kind):
    with pytest.raises(framing.ProtocolError):
        streams._listening_socket(socket.socket(family, kind).detach())


LINK = FILE | {"path": "link", "type": "symlink", "target": "/etc"}
LARGE = FILE | {"path": "a", "size": 2**20}
LIES = {
    "a name that leaves": ([FILE | {"path": "../a"}], hutch.PathError),
    "a file behind a link": ([LINK, FILE | {"path": "link/a"}], hutch.PathError),
    "a twin of a link": ([LINK, FILE | {"path": "a", "twin": "link"}], hutch.PathError),
    "a size without content": ([FILE | {"path": "a", "size": 512}, LINK], OSError),
    "an endless size": ([FILE | {"path": "a", "size": 2**60}, b"x"], hutch.FileTooLargeError),
    "too much data between holes": ([LARGE, {"hole": 0}, bytes(2**17)], hutch.FileTooLargeError),
    "a hole that was not announced": ([LARGE | {"size": 2}, b"x", {"hole": 1}], hutch.PathError),
    "a hole past the end": ([LARGE, {"hole": 2**20 + 1}], hutch.SandboxClosedError),
    "a hole backwards": ([LARGE, {"hole": -1}], hutch.SandboxClosedError),
    "empty holes": ([LARGE, {"hole": 0}, {"hole": 0}], hutch.SandboxClosedError),
    "more holes than blocks": ([LARGE, *[{"hole": 1}] * 2000], hutch.FileTooLargeError),
}


def packing(*items):
    def answer(number):
        kinds = [framing.DATA if isinstance(item, bytes) else framing.ENTRY for item in items]
        sent = b"".join(frame(kind, number, item) for kind, item in zip(kinds, items, strict=True))
        return sent + frame(framing.REPLY, number, {})

    return hutch.Sandbox(backend=Impostor(answer))


@pytest.mark.parametrize("name", LIES)
def test_guest_cannot_have_an_unsafe_snapshot_written(name, tmp_path):
    entries, error = LIES[name]
    with packing(*entries) as box, pytest.raises(error):
        box.snapshot(tmp_path / "state.tar", max_size="64k")
    assert os.listdir(tmp_path) == []


def test_guest_cannot_slip_a_header_in_after_a_files_content(tmp_path):
    header = tarfile.TarInfo("../planted").tobuf()
    box = packing(FILE | {"path": "a", "size": 512}, bytes(512) + header)
    with pytest.raises(hutch.SandboxClosedError, match="lost"):
        box.snapshot(tmp_path / "state.tar")
    assert os.listdir(tmp_path) == []
