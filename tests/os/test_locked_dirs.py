import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import pytest

from hutch._os import locked_dirs
from hutch._os.locked_dirs import create_locked, remove_tree, sweep

NOBODY = 65534


def as_ordinary_user(check):
    """Call `check(folder)` in a child process that file modes apply to."""
    folder = tempfile.mkdtemp()
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)
    if (pid := os.fork()) == 0:
        try:
            if os.geteuid() == 0:
                os.setuid(NOBODY)
            check(Path(folder))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status = os.waitpid(pid, 0)[1]
    subprocess.run(["rm", "-rf", folder])
    assert status == 0


def swept(parent):
    found = []
    sweep(str(parent), found.append)
    return found


def abandoned(parent):
    path, lock = create_locked(str(parent))
    os.close(lock)
    return path


def nest(top, depth):
    folder = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=folder)
        folder, above = os.open("d", os.O_RDONLY, dir_fd=folder), folder
        os.close(above)
    os.close(folder)


def test_claimed_folder_is_private_and_its_lock_is_not_inherited(tmp_path):
    path, lock = create_locked(str(tmp_path))
    assert os.stat(path).st_mode & 0o777 == 0o700
    assert not os.get_inheritable(lock)
    os.close(lock)


def test_folder_is_swept_only_after_its_last_holder_is_killed(tmp_path):
    path, lock = create_locked(str(tmp_path))
    assert swept(tmp_path) == []
    with subprocess.Popen(["sleep", "60"], pass_fds=[lock]) as holder:
        os.close(lock)
        while_held = swept(tmp_path)
        holder.kill()
    assert while_held == []
    assert swept(tmp_path) == [path]


def test_sweep_leaves_what_was_never_claimed(tmp_path):
    (tmp_path / "hutch-notes").mkdir()
    (tmp_path / "hutch-my-own-long-name").mkdir()
    (tmp_path / f"hutch-{'a' * 16}").symlink_to("hutch-notes")
    (tmp_path / f"hutch-{'b' * 16}").touch()
    os.mkfifo(tmp_path / f"hutch-{'c' * 16}")
    assert swept(tmp_path) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_sweep_leaves_other_users_folders(tmp_path):
    os.chown(abandoned(tmp_path), NOBODY, NOBODY)
    assert swept(tmp_path) == []


def test_sweep_carries_on_when_a_removal_fails(tmp_path):
    paths = {abandoned(tmp_path) for _ in range(3)}
    tried = set()

    def remove(path):
        tried.add(path)
        raise FileNotFoundError(path)

    sweep(str(tmp_path), remove)
    assert tried == paths
    assert set(swept(tmp_path)) == paths


def test_sweep_of_a_missing_parent_finds_nothing(tmp_path):
    assert swept(tmp_path / "missing") == []


def test_sweep_removes_a_folder_with_no_permissions():
    def check(parent):
        os.chmod(abandoned(parent), 0)
        sweep(str(parent), remove_tree)
        assert os.listdir(parent) == []

    as_ordinary_user(check)


def test_claim_starts_again_when_a_sweep_comes_just_before_its_lock(tmp_path, monkeypatch):
    def sweep_then_lock(*arguments):
        monkeypatch.undo()
        sweep(str(tmp_path), os.rmdir)
        locked_dirs.fcntl.flock(*arguments)

    monkeypatch.setattr(locked_dirs.fcntl, "flock", sweep_then_lock)
    path, lock = create_locked(str(tmp_path))
    assert os.path.samestat(os.stat(path), os.fstat(lock))
    os.close(lock)


def test_claims_survive_constant_sweeping(tmp_path):
    done = threading.Event()

    def keep_sweeping():
        while not done.is_set():
            sweep(str(tmp_path), os.rmdir)

    sweeper = threading.Thread(target=keep_sweeping)
    sweeper.start()
    try:
        for _ in range(500):
            path, lock = create_locked(str(tmp_path))
            os.rmdir(path)
            os.close(lock)
    finally:
        done.set()
        sweeper.join()


def test_remove_tree_follows_no_links(tmp_path):
    outside, top = tmp_path / "outside", tmp_path / "top"
    outside.mkdir()
    (outside / "kept").touch()
    (top / "a").mkdir(parents=True)
    (top / "a" / "link").symlink_to(outside)
    (top / "dangling").symlink_to("missing")
    os.mkfifo(top / os.fsdecode(b"\xff\n"))
    (tmp_path / "link").symlink_to(outside)
    remove_tree(str(top))
    remove_tree(str(tmp_path / "link"))
    remove_tree(str(tmp_path / "missing"))
    assert os.listdir(tmp_path) == ["outside"]
    assert os.listdir(outside) == ["kept"]


@pytest.mark.parametrize("mode", [0o000, 0o100, 0o300, 0o400, 0o500, 0o600])
def test_remove_tree_gets_past_any_mode(mode):
    def check(parent):
        (parent / "top/a/b").mkdir(parents=True)
        (parent / "top/a/b/file").touch(0)
        for name in ("top/a/b", "top/a", "top"):
            (parent / name).chmod(mode)
        remove_tree(str(parent / "top"))
        assert os.listdir(parent) == []

    as_ordinary_user(check)


def test_remove_tree_goes_deeper_than_paths_recursion_and_descriptors(any_depth):
    def check(parent):
        (parent / "top").mkdir()
        nest(parent / "top", 5000)
        spare = os.dup(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (spare + 32, spare + 32))
        remove_tree(str(parent / "top"))
        assert os.listdir(parent) == []

    as_ordinary_user(check)


def test_remove_tree_takes_linear_time(tmp_path, any_depth):
    def cost(depth):
        (tmp_path / "top").mkdir()
        nest(tmp_path / "top", depth)
        start = time.process_time()
        remove_tree(str(tmp_path / "top"))
        return (time.process_time() - start) / depth

    assert cost(10_000) < 5 * cost(500)


def test_remove_tree_stops_when_a_folder_is_moved_out_from_under_it(tmp_path, monkeypatch):
    (tmp_path / "top/a/b").mkdir(parents=True)
    (tmp_path / "outside").mkdir()

    def move_then_remove(*arguments, **keywords):
        monkeypatch.undo()
        shutil.move(tmp_path / "top/a", tmp_path / "outside/a")
        os.rmdir(*arguments, **keywords)

    monkeypatch.setattr(os, "rmdir", move_then_remove)
    with pytest.raises(OSError, match="moved"):
        remove_tree(str(tmp_path / "top"))
    assert (tmp_path / "outside/a").is_dir()


def test_importing_claims_stays_light():
    code = (
        "import sys; sys.path[:0] = sys.argv[1:]; import hutch._os.locked_dirs; print(*sys.modules)"
    )
    source = Path(locked_dirs.__file__).parents[2]
    modules = subprocess.check_output([sys.executable, "-IS", "-c", code, source], text=True)
    assert not {"typing", "pathlib", "re", "shutil"} & set(modules.split())
