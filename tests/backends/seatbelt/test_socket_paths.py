"""The backends that cannot mount leave room for a Unix socket's path, given macOS's TMPDIR."""

import hutch

MACOS_TMPDIR = "/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T/"
MACOS_LONGEST_PATH = 103


def test_multiprocessing_can_listen(monkeypatch):
    monkeypatch.setenv("TMPDIR", MACOS_TMPDIR)
    code = "from multiprocessing.connection import Listener; print(end=Listener().address)"
    path = hutch.run(code, backend="host").check().stdout
    assert len(f"/private{path}") <= MACOS_LONGEST_PATH
