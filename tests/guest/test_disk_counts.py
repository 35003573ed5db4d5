"""A count of the disk is made in turns, and the files change between them."""

import os
from types import SimpleNamespace

import pytest

from hutch._guest.server.limits import watched_disk
from hutch._guest.server.limits.idle import IdleWatch
from hutch._guest.server.loop import Loop
from hutch._os.disk_space import OverLimit

LIMIT = 2**20
FEW_ENTRIES = watched_disk._FEW_ENTRIES


class Watched:
    def __init__(self, folder):
        self.overflows = 0
        self.loop = Loop()
        self.watchdog = SimpleNamespace(idle=IdleWatch(self.loop, self.code_processes))
        self.working = self.busy = False
        settings = {"folders": [str(folder)], "foreign": [], "limit": LIMIT}
        self.disk = watched_disk.WatchedDisk(settings, self)

    def is_busy(self):
        return self.busy

    def is_working(self):
        return self.working

    def code_processes(self):
        return []

    def on_disk_overflow(self):
        self.overflows += 1

    def begin_count(self):
        """It pauses after the first file."""
        self.disk._count_slice()
        assert self.disk._count

    def finish_count(self):
        while self.disk._count:
            self.loop.run_once()

    def count(self):
        self.begin_count()
        self.finish_count()


@pytest.fixture(autouse=True)
def one_file_a_turn(monkeypatch):
    monkeypatch.setattr(watched_disk, "_TIME_SLICE", -1)
    monkeypatch.setattr(watched_disk, "_FEW_ENTRIES", 0)


def grow(path, share_of_limit):
    with path.open("ab") as file:
        file.write(b"x" * int(share_of_limit * LIMIT))


def test_a_file_removed_during_a_count_is_not_taken_for_growth(tmp_path):
    grow(tmp_path / "a-script", 0.1)
    grow(tmp_path / "big", 2)
    watched = Watched(tmp_path)
    watched.begin_count()
    (tmp_path / "a-script").unlink()
    assert watched.disk.admit()
    watched.finish_count()
    watched.count()
    assert watched.overflows == 0


def test_a_new_command_is_not_blamed_for_what_was_written_before_it(tmp_path):
    grow(tmp_path / "big", 2)
    watched = Watched(tmp_path)
    watched.begin_count()
    grow(tmp_path / "big", 1)
    assert watched.disk.admit()
    watched.finish_count()
    watched.count()
    assert watched.overflows == 0


def test_what_was_cleaned_up_cannot_be_written_again(tmp_path):
    grow(tmp_path / "a", 2)
    grow(tmp_path / "b", 2)
    watched = Watched(tmp_path)
    assert watched.disk.admit()
    (tmp_path / "b").unlink()
    watched.count()
    grow(tmp_path / "a", 1)
    watched.count()
    assert watched.overflows == 1


def test_a_file_that_a_command_has_emptied_can_be_written_again_by_it(tmp_path):
    grow(tmp_path / "a", 2)
    watched = Watched(tmp_path)
    watched.working = watched.disk.admit()
    (tmp_path / "a").write_bytes(b"")
    watched.count()
    grow(tmp_path / "a", 2)
    watched.count()
    assert watched.overflows == 0


def test_blocks_that_the_file_system_adds_by_itself_are_not_taken_for_growth(tmp_path):
    grow(tmp_path / "big", 2)
    with (tmp_path / "in-pieces").open("wb") as file:
        for piece in range(64):
            os.pwrite(file.fileno(), b"x", piece * 2**16)
        watched = Watched(tmp_path)
        watched.count()
        before = watched.disk.used()
        os.fsync(file.fileno())
    if watched.disk.used() == before:
        pytest.skip("this file system added no block when it wrote the file back")
    watched.count()
    assert watched.overflows == 0


def test_small_steps_over_the_limit_add_up(tmp_path):
    grow(tmp_path / "big", 2)
    watched = Watched(tmp_path)
    overflows = []
    for _ in range(3):
        grow(tmp_path / "big", 0.1)
        watched.count()
        overflows.append(watched.overflows)
    assert overflows == [0, 0, 1]


@pytest.mark.parametrize("share_at_first", [0, 2])
def test_a_disk_within_its_limit_gets_no_margin(tmp_path, share_at_first):
    grow(tmp_path / "old", share_at_first)
    grow(tmp_path / "big", 0.95)
    watched = Watched(tmp_path)
    (tmp_path / "old").unlink()
    watched.count()
    grow(tmp_path / "big", 0.06)
    watched.count()
    assert watched.overflows == 1


def test_asking_for_the_usage_excuses_no_growth(tmp_path):
    watched = Watched(tmp_path)
    grow(tmp_path / "big", 2)
    assert watched.disk.used() > LIMIT
    watched.count()
    assert watched.overflows == 1


@pytest.mark.parametrize(("growth", "overflows"), [(0, 0), (0.6, 1)])
def test_a_large_file_moved_during_a_count_is_counted_once(tmp_path, growth, overflows):
    grow(tmp_path / "big", 0.6)
    (tmp_path / "later").mkdir()
    watched = Watched(tmp_path)
    watched.begin_count()
    grow((tmp_path / "big").rename(tmp_path / "later/big"), growth)
    watched.finish_count()
    assert watched.overflows == overflows


def test_a_few_files_are_counted_at_once_however_slow_the_guest(tmp_path, monkeypatch):
    monkeypatch.setattr(watched_disk, "_FEW_ENTRIES", FEW_ENTRIES)
    monkeypatch.setattr(watched_disk, "could_fill", lambda *_: True)
    monkeypatch.setattr(watched_disk.WatchedDisk, "_on_host", lambda _: (0, 0))  # others free it
    watched = Watched(tmp_path)
    grow(tmp_path / "a", 0.9)
    watched.disk._count_slice()
    assert watched.disk.last_used() >= 0.9 * LIMIT
    assert watched.disk.admit()
    grow(tmp_path / "b", 0.9)
    watched.disk.settle()
    assert watched.overflows == 1


@pytest.fixture
def host(monkeypatch):
    """A file system whose use stays the same, as when others free what the sandbox takes."""
    state = SimpleNamespace(used=0)
    monkeypatch.setattr(watched_disk.WatchedDisk, "_on_host", lambda _: (state.used, 0))
    return state


@pytest.fixture
def clock(monkeypatch):
    """The time for which code may have been writing, which passes only when a test says so."""
    state = SimpleNamespace(could_fill=False)
    monkeypatch.setattr(watched_disk, "could_fill", lambda *_: state.could_fill)
    return state


def write(watched, path, share_of_limit):
    watched.disk.reserve(int(share_of_limit * LIMIT))
    grow(path, share_of_limit)
    watched.disk.wrote()


def run_briefly(watched):
    assert watched.disk.admit()
    watched.disk.settle()
    watched.disk.changed()


@pytest.mark.usefixtures("host", "clock")
def test_small_writes_and_short_commands_start_no_count(tmp_path):
    grow(tmp_path / "old", 0.5)
    watched = Watched(tmp_path)
    watched.disk._sizes = lambda: pytest.fail("it counts")
    for number in range(10):
        write(watched, tmp_path / str(number), 0.001)
        run_briefly(watched)


@pytest.mark.usefixtures("host", "clock")
@pytest.mark.parametrize("writer", ["command", "guest"])
def test_a_count_that_is_put_off_is_made(tmp_path, writer):
    watched = Watched(tmp_path)
    grow(tmp_path / "unexpected", 2)
    run_briefly(watched) if writer == "command" else write(watched, tmp_path / "a", 0.001)
    assert watched.loop._timers
    while not watched.overflows:
        watched.loop.run_once()


def test_a_write_is_followed_by_a_count_if_it_may_have_taken_more_than_it_reserved(tmp_path, host):
    watched = Watched(tmp_path)
    grow(tmp_path / "unexpected", 2)
    host.used += 2 * LIMIT
    write(watched, tmp_path / "a", 0.001)
    watched.finish_count()
    assert watched.overflows == 1


@pytest.mark.usefixtures("host")
def test_a_file_that_is_replaced_again_and_again_does_not_seem_to_fill_the_disk(tmp_path):
    watched = Watched(tmp_path)
    for _ in range(20):
        (tmp_path / "a").write_bytes(b"")
        write(watched, tmp_path / "a", 0.04)
        watched.finish_count()
    assert watched.disk._used < 0.15 * LIMIT


@pytest.mark.usefixtures("host")
def test_what_a_short_command_wrote_leaves_less_room_for_a_write(tmp_path, clock):
    watched = Watched(tmp_path)
    grow(tmp_path / "a", 0.6)
    run_briefly(watched)
    clock.could_fill = True
    with pytest.raises(OverLimit):
        watched.disk.reserve(LIMIT // 2)


@pytest.mark.usefixtures("host")
def test_what_is_written_behind_a_count_leaves_less_room_for_a_write(tmp_path):
    grow(tmp_path / "b", 0.01)
    watched = Watched(tmp_path)
    watched.begin_count()
    write(watched, tmp_path / "a", 0.6)
    watched.finish_count()
    with pytest.raises(OverLimit):
        watched.disk.reserve(LIMIT // 2)


@pytest.mark.usefixtures("host")
def test_a_process_that_writes_behind_a_count_and_ends_before_it_is_counted(tmp_path):
    grow(tmp_path / "b", 0.01)
    watched = Watched(tmp_path)
    watched.busy = True
    watched.begin_count()
    grow(tmp_path / "a", 2)
    watched.busy = False
    watched.finish_count()
    assert watched.loop._timers
    while not watched.overflows:
        watched.loop.run_once()


@pytest.mark.usefixtures("host")
def test_a_sleeper_that_wakes_and_ends_is_counted_whatever_others_freed(tmp_path, clock):
    grow(tmp_path / "old", 0.01)
    watched = Watched(tmp_path)
    assert watched.disk.admit()
    watched.watchdog.idle.skips = lambda *_: True
    watched.loop.run_once()
    grow(tmp_path / "big", 2)
    clock.could_fill = True
    watched.disk.settle()
    assert watched.overflows == 1
