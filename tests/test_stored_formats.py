"""What version 1 stored still opens. Never change these samples: add those of a new version.

The sample of a policy file is in model/test_policy_file.py.
"""

import gzip
import json
import re

import pytest

import hutch
from hutch._cli import main

pytestmark = pytest.mark.usefixtures("native")

# One block of 512 bytes in each entry. <N> stands for N zero bytes.
SNAPSHOT = [
    "hutch-snapshot.json<81>0000644<1>0000000<1>0000000<1>00000000036<1>00000000000<1>011607<1> 0"
    "<100>ustar<1>00<247>",
    '{"version": 1, "packages": []}<482>',
    "././@PaxHeader<86>0000000<1>0000000<1>0000000<1>00000000026<1>00000000000<1>010213<1> x"
    "<100>ustar<1>00<247>",
    "22 mtime=1700000000.5\n<490>",
    "workspace/bin/<86>0000755<1>0000000<1>0000000<1>00000000000<1>14524770400<1>010555<1> 5"
    "<100>ustar<1>00<247>",
    "././@PaxHeader<86>0000000<1>0000000<1>0000000<1>00000000062<1>00000000000<1>010213<1> x"
    "<100>ustar<1>00<247>",
    "28 path=workspace/bin/café\n22 mtime=1700000000.5\n<462>",
    "workspace/bin/caf?<82>0000750<1>0000000<1>0000000<1>00000000010<1>14524770400<1>011315<1> 0"
    "<100>ustar<1>00<247>",
    "echo hi\n<504>",
    "././@PaxHeader<86>0000000<1>0000000<1>0000000<1>00000000054<1>00000000000<1>010214<1> x"
    "<100>ustar<1>00<247>",
    "22 linkpath=bin/café\n22 mtime=1700000000.5\n<468>",
    "workspace/link<86>0000777<1>0000000<1>0000000<1>00000000000<1>14524770400<1>012205<1> 2"
    "bin/caf?<92>ustar<1>00<247>",
    "././@PaxHeader<86>0000000<1>0000000<1>0000000<1>00000000066<1>00000000000<1>010217<1> x"
    "<100>ustar<1>00<247>",
    "32 linkpath=workspace/bin/café\n22 mtime=1700000000.5\n<458>",
    "workspace/twin<86>0000750<1>0000000<1>0000000<1>00000000000<1>14524770400<1>014215<1> 1"
    "workspace/bin/caf?<82>ustar<1>00<247>",
    "end.json<92>0000644<1>0000000<1>0000000<1>00000000042<1>00000000000<1>007402<1> 0"
    "<100>ustar<1>00<247>",
    '{"entries": 4, "crc32": 179193395}<478>',
    "<512>",
    "<512>",
]

JOBS = """\
{"id": "hello", "code": "print(input())", "stdin": "é", "timeout": 5, "metadata": {"model": "m"}}
{"id": 2, "code": "def add(a, b): return a - b", \
"cases": [{"call": "add", "args": [1, 2], "expected": 3}]}
{"id": "new", "code": "print(1)"}
"""
RESULTS = """\
{"version": 1, "id": "hello", "status": "ok", "exit_code": 0, "ok": true, "timed_out": false, \
"oom_killed": false, "stdout": "\\u00e9\\n", "stderr": "", "truncated": false, "duration": 0.016, \
"usage": {"cpu_time": 0.002, "peak_memory": 1048576}, "backend": "native", "enforced": ["cpus"], \
"files": {}, "files_skipped": [], "digest": "91ec22bbe4ade0ed", "metadata": {"model": "m"}}
{"version": 1, "id": 2, "passed": false, "verdict": "wrong_answer", "passed_count": 0, "total": 1, \
"cases": [{"verdict": "wrong_answer", "message": "expected 3, got -1", "result": {"status": "ok", \
"exit_code": 0, "ok": true, "timed_out": false, "oom_killed": false, "stdout": "", "stderr": "", \
"truncated": false, "duration": 0.103, "usage": {"cpu_time": 0.004, "peak_memory": 1429504}, \
"backend": "native", "enforced": ["cpus"], "files": {}, "files_skipped": []}}], \
"digest": "8dd05b99a8ba90a5"}
"""


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
def test_a_snapshot_opens(tmp_path, pack):
    text = re.sub(r"<(\d+)>", lambda zeros: "\0" * int(zeros[1]), "".join(SNAPSHOT))
    (path := tmp_path / "state.tar").write_bytes(pack(text.encode()))
    with hutch.Sandbox(snapshot=path) as box:
        entries = {entry.path: entry for entry in box.files.list(recursive=True)}
        assert list(entries) == ["bin", "bin/café", "link", "twin"]
        assert (entries["twin"].mode, entries["twin"].mtime) == (0o750, 1700000000.5)
        assert entries["link"].target == "bin/café"
        assert box.exec("[ twin -ef bin/café ] && ./link").stdout == "hi\n"


def test_a_persistent_workspace_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path))
    (files := tmp_path / "workspaces/notes/files").mkdir(parents=True)
    (files.parent / "manifest.json").write_text('{"version": 1, "created": 1700000000.5}')
    (files / "a.txt").write_text("kept\n")
    (info,) = hutch.workspaces.list(backend="native")
    assert (info.name, info.created, info.busy) == ("notes", 1700000000.5, False)
    with hutch.Sandbox(workspace="notes", backend="native") as box:
        box.exec("echo more >> a.txt").check()
    assert (files / "a.txt").read_text() == "kept\nmore\n"


def test_a_batch_resumes_from_its_results(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.jsonl").write_text(JOBS, encoding="utf-8")
    (results := tmp_path / "results.jsonl").write_text(RESULTS)
    assert main(["batch", "jobs.jsonl", "-o", "results.jsonl"]) == 0
    *kept, added = results.read_text().splitlines()
    assert (kept, json.loads(added)["id"]) == (RESULTS.splitlines(), "new")
    assert "2 ok, 1 wrong_answer" in capfd.readouterr().err
