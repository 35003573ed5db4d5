"""A writer that is killed leaves a hidden temp file, which the next one in that folder removes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support_stored import STORED

import hutch
from hutch._storage import atomic_file

pytestmark = pytest.mark.usefixtures("native")

DIE_AT_THE_RENAME = """
import os
def replace(temp, path, rename=os.replace, **folders):
    if os.path.basename(path).startswith("killed"):
        os.kill(os.getpid(), 9)
    rename(temp, path, **folders)
os.replace = replace
"""
SETUP = """
import hutch, os, shutil
os.environ["HUTCH_HOME"] = os.path.abspath("home")  # no other test is to find these workspaces
from hutch._cli import main
def box():
    return hutch.Sandbox(files={"a": "x"}, backend="native")
"""
SAVES = {
    "snapshot": "with box() as b: b.snapshot(f'{name}.tar')",
    "download": "with box() as b: b.files.download('a', f'{name}.tar')",
    "export": """
hutch.run("open('a', 'w')", workspace=name, backend="native")
hutch.workspaces.export(name, f'{name}.tar', backend="native")
""",
    "results": f"""
open(f'{{name}}.tar', 'wb').write({(STORED / "1/results.jsonl").read_bytes()[:100]!r})
from hutch._batch.result_file import ResultFile
ResultFile(f'{{name}}.tar').close()
""",
    "compiled module": """
from hutch._wasm_modules.disk_cache import write_whole
write_whole(f'./{name}.tar', b'x')
""",
}


def hidden(folder):
    return sorted(name for name in os.listdir(folder) if name.startswith("."))


@pytest.fixture(params=["root", "ordinary"])
def python(request, tmp_path):
    """Runs code in an empty folder, which is its `folder`."""

    def run(code):
        if request.param == "root":
            command = [sys.executable, "-c", code]
            return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return user.run("-c", code, cwd=run.folder)

    run.folder = tmp_path
    if request.param == "ordinary":
        user = request.getfixturevalue("ordinary_user")
        run.folder = user.home / tmp_path.name
        user.run("-c", f"import os; os.mkdir({tmp_path.name!r})").check_returncode()
    return run


@pytest.mark.parametrize("save", SAVES)
def test_the_next_save_removes_the_temp_file_of_a_killed_one(python, save):
    killed = python(f"name = 'killed'\n{DIE_AT_THE_RENAME}{SETUP}{SAVES[save]}")
    assert (killed.returncode, len(hidden(python.folder))) == (-signal.SIGKILL, 1), killed.stderr
    done = python(f"name = 'next'\n{SETUP}{SAVES[save]}")
    assert (done.returncode, hidden(python.folder)) == (0, []), done.stderr
    assert (python.folder / "next.tar").exists()


def test_the_next_build_of_a_vm_image_removes_the_folder_of_a_killed_one(python):
    stage = "from hutch._backends.microvm.build import _stage\nwith _stage('.') as stage: "
    python(f"import os\n{stage}(stage / 'kernel').touch(); os.kill(os.getpid(), 9)")
    assert len(os.listdir(python.folder)) == 1
    assert (python(f"{stage}pass").returncode, os.listdir(python.folder)) == (0, [])


def test_only_abandoned_temp_files_are_removed(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / ".hutch-notes.partial").touch()
    (tmp_path / f".hutch-{'0' * 16}.partial").symlink_to("precious")
    os.mkfifo(tmp_path / f".hutch-{'1' * 16}.partial")
    others = hidden(tmp_path)
    with atomic_file.atomic_write(str(tmp_path / "slow")) as slow:
        slow.file.write(b"whole")
        with atomic_file.atomic_write(str(tmp_path / "quick")):
            pass
    assert (hidden(tmp_path), (tmp_path / "slow").read_bytes()) == (others, b"whole")


def test_a_temp_file_that_is_swept_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    def sweep_first(fd):
        monkeypatch.undo()
        atomic_file.AtomicFile(str(tmp_path / "other")).commit()
        return atomic_file._hold(fd)

    monkeypatch.setattr(atomic_file, "_hold", sweep_first)
    atomic_file.AtomicFile(str(tmp_path / "own")).commit()
    assert sorted(os.listdir(tmp_path)) == ["other", "own"]


def test_writers_in_one_folder_leave_each_other_alone(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: atomic_file.AtomicFile(str(tmp_path / str(n % 8))).commit(), range(1000)
            )
        )
    assert sorted(os.listdir(tmp_path)) == list("01234567")


def test_a_large_folder_is_not_listed_for_each_file(tmp_path, monkeypatch):
    listed = []
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda place: listed.append(listdir(place)) or listed[-1])
    for number in range(2000):
        atomic_file.AtomicFile(str(tmp_path / str(number))).commit()
    assert sum(map(len, listed)) < 2000 * 200


def test_a_sandbox_removes_the_old_temp_files_of_a_killed_guest(tmp_path):
    old, recent, own = (tmp_path / f".hutch-{end}" for end in ("0" * 16, "1" * 16, "notes"))
    for path in (old, recent, own):
        path.write_text("half")
    for path in (old, own):
        os.utime(path, (1e9, 1e9))
    with hutch.Sandbox(project=tmp_path) as box:
        box.files.write("new", "x")
    assert hidden(tmp_path) == [recent.name, own.name]
