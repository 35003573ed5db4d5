"""The disk's watchdog, a removal and a snapshot may all be in one closed folder at once."""

import os
import subprocess
import sys

import pytest

from hutch._os.paths import walk


@pytest.fixture
def closed(tmp_path):
    (folder := tmp_path / "closed").mkdir()
    (folder / "file").touch()
    folder.chmod(0)
    yield folder
    folder.chmod(0o700)


def paused_in(folder, **options):
    visits = walk(None, os.fspath(folder), closed="force", **options)
    next(visits)
    return visits


def mode(folder):
    return folder.stat().st_mode & 0o777


@pytest.mark.parametrize(("is_removal", "needed"), [(False, 0o500), (True, 0o700)])
def test_a_folder_stays_open_until_the_last_walk_has_left(closed, is_removal, needed):
    first, second = paused_in(closed), paused_in(closed, folders_last=is_removal)
    first.close()
    assert mode(closed) == needed
    second.close()
    assert mode(closed) == 0


@pytest.mark.parametrize("chosen", [0o755, 0o100])
@pytest.mark.parametrize("is_walked_again", [False, True])
def test_a_mode_that_the_code_sets_meanwhile_is_kept(closed, chosen, is_walked_again):
    first = paused_in(closed)
    closed.chmod(chosen)
    if is_walked_again:
        paused_in(closed).close()
    first.close()
    assert mode(closed) == chosen


def test_a_deep_walk_does_not_follow_a_folder_that_is_moved_under_it(tmp_path):
    deep = tmp_path.joinpath("top", *"d" * 300)
    deep.mkdir(parents=True)
    (deep / "file").touch()
    visits = walk(None, os.fspath(tmp_path / "top"), paths=False)
    assert "file" in (name for _, name, _, _ in visits)
    deep.rename(tmp_path / "outside")
    with pytest.raises(OSError, match="moved"):
        next(visits)


CLOSED_DURING_A_COUNT = """
import os, sys, types
from hutch._guest.confine.capabilities import set_capabilities
from hutch._guest.server.limits.watched_disk import WatchedDisk

folder, closings = sys.argv[1], int(sys.argv[2])
set_capabilities(())  # or modes would mean nothing to root
nobody = types.SimpleNamespace(loop=None, code_processes=list)
nobody.watchdog = types.SimpleNamespace(idle=None)
disk = WatchedDisk({"folders": [folder], "foreign": [], "limit": 2**20}, nobody)
undisturbed, total = disk.used(), 0
for size in disk._sizes():
    total += size
    if closings and size > 0:
        os.chmod(folder, 0)
        closings -= 1
os.chmod(folder, 0o700)
print("exact" if total == undisturbed else "over" if total > 2**20 else total)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it drops Linux's capabilities")
@pytest.mark.parametrize(("closings", "count"), [(1, "exact"), (2, "exact"), (99, "over")])
def test_closing_a_folder_is_no_overflow_unless_it_keeps_the_count_out(tmp_path, closings, count):
    for name in "abc":
        (tmp_path / name).touch()
    command = [sys.executable, "-c", CLOSED_DURING_A_COUNT, tmp_path, str(closings)]
    assert subprocess.check_output(command, text=True) == f"{count}\n"
