"""For a caller that is root: open the mount sources, switch to user `nobody`, and run `bwrap`.

`bwrap` alone would make the code the host's root user, and `nobody` could not reach the sources.
"""

from __future__ import annotations

import os
import sys

from hutch._guest.broker.native import NOBODY, NativeBroker
from hutch._guest.confine import mounts
from hutch._os import namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    """The arguments are a staging folder, each source after its flags, `--`, and the command.

    The sources are put in that folder, numbered from 0, in a mount namespace of this process's.
    """
    stage, *rest = sys.argv[2:]
    end = rest.index("--")
    broker = NativeBroker({"root": True})
    try:
        trees = [
            broker.open_tree(path, "w" in flags, as_owner="o" in flags, is_real="o" in flags)
            for flags, path in zip(rest[:end:2], rest[1:end:2], strict=True)
        ]
        namespaces.unshare(namespaces.MOUNT)
        mounts.stop_propagation()
        mounts.attach(mounts.create("tmpfs", mounts.NO_DEVICES, mode="755"), stage)
        for number, tree in enumerate(trees):
            mounts.attach(tree, f"{stage}/{number}")
        os.setgroups([])
        uid, gid = NOBODY
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        os.execv(rest[end + 1], rest[end + 1 :])
    except OSError as error:
        sys.exit(f"cannot leave the root user: {error}")
