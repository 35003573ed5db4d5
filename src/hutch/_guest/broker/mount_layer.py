"""Mounting a layer of packages in a sandbox that is running, from outside it."""

from __future__ import annotations

import fcntl
import os
import sys

from hutch._guest.confine import mounts
from hutch._os import namespaces

_NS_GET_USERNS = 0xB701


def mount_layer(sandbox: int, folder: str, place: str) -> None:
    """Enter the mount namespace `sandbox` (a descriptor) and stay in it. Import nothing there."""
    parent, name = os.path.split(place)
    layer = mounts.restrict(mounts.clone(folder), mounts.READ_ONLY | mounts.NO_DEVICES)
    namespaces.enter(sandbox, namespaces.MOUNT)
    if os.path.ismount(parent):
        parent_mount = mounts.make_writable(mounts.clone(parent))  # a copy, hidden from the code
        os.mkdir(name, dir_fd=parent_mount)
        os.close(parent_mount)
    else:  # the root may be shared with other sandboxes
        parent_mount = mounts.create("tmpfs", mounts.NO_DEVICES, mode="755")
        os.mkdir(name, dir_fd=parent_mount)
        mounts.attach(mounts.restrict(parent_mount, mounts.READ_ONLY), parent)
    mounts.attach(layer, place)


def main() -> None:
    """For a sandbox that has no broker. Standard input is its mount namespace."""
    folder, place, rights = sys.argv[2:]
    try:
        if rights != "root":  # the owner of a user namespace has all capabilities in it
            namespaces.enter(fcntl.ioctl(0, _NS_GET_USERNS), namespaces.USER)
            namespaces.unshare(namespaces.MOUNT)
        mount_layer(0, folder, place)
    except OSError as error:
        os.write(2, os.fsencode(str(error)))
        os._exit(1)
    os._exit(0)
