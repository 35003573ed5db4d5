"""Where hutch keeps things on the host."""

import os


def folder(name: str) -> str:
    """A folder of hutch's that only this user can enter. `HUTCH_HOME` moves them all."""
    from platformdirs import user_data_dir

    home = os.path.expanduser(os.environ.get("HUTCH_HOME") or user_data_dir("hutch", False))
    path = os.path.realpath(os.path.join(home, name))
    os.makedirs(path, mode=0o700, exist_ok=True)
    return path
