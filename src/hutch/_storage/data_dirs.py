"""Where hutch keeps things on the host."""

import os


def folder(name: str) -> str:
    """A folder of hutch's that only this user can enter. `HUTCH_HOME` moves them all."""
    return make(os.path.join(_hutch_home(), name))


def make(path: str) -> str:
    """Returns the real path of a folder that only this user can enter."""
    path = os.path.realpath(path)
    os.makedirs(path, mode=0o700, exist_ok=True)
    return path


def git_records() -> str:
    """Where the git guard's records go. It may not exist, and its links are not resolved.

    hutch renames what a record names, so no code may ever have written there. That rules out
    `HUTCH_HOME`, which may lie in a checkout, and which a caller with another one would not guard.
    """
    from platformdirs import user_state_dir

    has_own_place = os.environ.get("XDG_STATE_HOME") or _has_home()
    parent = user_state_dir("hutch", False) if has_own_place else _hutch_home()
    return os.path.abspath(os.path.join(parent, "git"))


def _hutch_home() -> str:
    from platformdirs import user_data_dir

    return os.path.expanduser(os.environ.get("HUTCH_HOME") or user_data_dir("hutch", False))


def _has_home() -> bool:
    """Not judged by its mode, which code with the home folder mounted could change."""
    home = os.path.expanduser("~")
    try:
        return os.stat(home).st_uid == os.geteuid() and not os.statvfs(home).f_flag & os.ST_RDONLY
    except OSError:
        return False
