"""The disk's watchdog, a removal and a snapshot may all be in one closed folder at once."""

import os

import pytest

from hutch._guest.paths import walk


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
