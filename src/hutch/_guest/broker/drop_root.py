"""For a caller that is root: open the mount sources, switch to user `nobody`, and run `bwrap`.

`bwrap` alone would make the code the host's root user, and `nobody` could not reach the sources.
"""

from __future__ import annotations

import os
import sys

from hutch._guest.broker.native import TreeOpener
from hutch._guest.confine import capabilities, mounts
from hutch._os import namespaces
from hutch._wire.sandbox_layout import NOBODY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    """The arguments are a staging folder, each source after its flags, `--`, and the command.

    The sources are put in that folder, numbered from 0, in a mount namespace of this process's.
    """
    stage, *rest = sys.argv[2:]
    end = rest.index("--")
    opener = TreeOpener(is_root=True)
    try:
        trees = [
            opener.open_tree(path, "w" in flags, as_owner="o" in flags, is_real="o" in flags)
            for flags, path in zip(rest[:end:2], rest[1:end:2], strict=True)
        ]
        namespaces.unshare(namespaces.MOUNT)
        mounts.stop_propagation()
        mounts.attach(mounts.create("tmpfs", mounts.NO_DEVICES, mode="755"), stage)
        for number, tree in enumerate(trees):
            mounts.attach(tree, f"{stage}/{number}")
        capabilities.switch_user(NOBODY)
        os.execv(rest[end + 1], rest[end + 1 :])
    except OSError as error:
        sys.exit(f"cannot leave the root user: {error}")
