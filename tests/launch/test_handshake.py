"""What the caller and a process that it starts do with a message that they cannot accept."""

import ast
import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support_needs import require_backend

import hutch
from hutch._wire import control, control_frames, framing

UPGRADED_WHILE_RUNNING = """
import pathlib, sys, hutch
from hutch._wire import control_frames
source = pathlib.Path(control_frames.__file__)
source.write_text(source.read_text().replace(control_frames.VERSION, "99.0.post1"))
try:
    hutch.run("", backend=sys.argv[1])
except hutch.HutchError as error:
    print(type(error).__name__, error)
"""
WRONG_MESSAGE = """
import sys, hutch
from hutch._wire import control_frames
frame = control_frames.frame
control_frames.frame = lambda message: frame(
    {"type": "novel"} if message["type"] == sys.argv[2] else message
)
try:
    hutch.run("", backend=sys.argv[1])
except hutch.BackendError as error:
    print(error)
"""


def test_the_version_changes_with_the_release_and_with_any_message():
    fields = [
        (
            node.name,
            field.target.id,
            ast.unparse(field.annotation),
        )
        for path in sorted(Path(control_frames.__file__).parent.glob("*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    ]
    assert len(fields) > 100
    version = f"{hutch.__version__}+{hashlib.sha256(repr(sorted(fields)).encode()).hexdigest()[:8]}"
    assert version == control_frames.VERSION, f"set VERSION to {version}"


@pytest.mark.parametrize("backend", ["native", "landlock", "bubblewrap", "host"])
def test_an_upgrade_under_a_running_caller_is_explained(backend, tmp_path):
    require_backend(backend)
    shutil.copytree(os.path.dirname(hutch.__file__), tmp_path / "hutch")
    command = [sys.executable, "-c", UPGRADED_WHILE_RUNNING, backend]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert said.startswith(f"BackendError this program loaded hutch {control_frames.VERSION}, but")
    assert "'99.0.post1'" in said
    assert "restart this program" in said


@pytest.mark.parametrize(
    ("backend", "replaced"),
    [("native", "broker"), ("native", "native_template"), ("host", "spawned")],
)
def test_an_unknown_message_is_an_error(backend, replaced):
    require_backend(backend)
    said = subprocess.check_output(
        [sys.executable, "-c", WRONG_MESSAGE, backend, replaced], text=True
    )
    assert "ended as it started" in said
    assert replaced == "native_template" or re.search(r"novel\W+ was not expected", said)


def test_nothing_is_read_from_a_caller_of_another_version():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        control.send(ours, {"type": "hello", "version": "99"})
        control.send(ours, {"type": "fork"})
        ours.shutdown(socket.SHUT_WR)
        with pytest.raises(EOFError):
            control.handshake(theirs, theirs)
        assert control.receive(ours) == (control_frames.HELLO, [])


def test_a_message_may_arrive_in_pieces_and_nothing_past_it_is_read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        receiver, data = control.Receiver(theirs), control_frames.frame(control_frames.HELLO)
        for byte in data[:-1]:
            ours.send(bytes([byte]))
            with pytest.raises(BlockingIOError):
                receiver.receive()
        ours.send(data[-1:] + b"next")
        assert receiver.receive() == (control_frames.HELLO, [])
        assert theirs.recv(9) == b"next"


def test_a_frame_of_another_exchange_is_no_control_message():
    with pytest.raises(framing.ProtocolError):
        control_frames.parse(framing.NOTIFY, 1, b'{"type":"ready"}')
