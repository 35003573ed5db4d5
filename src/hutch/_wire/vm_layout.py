"""The processes that confine QEMU, and those inside the VM.

    broker ── template ── jailer ── QEMU ┄┄ init ── guest ── the code

Up to the jailer, this is `native`. The constants are what host, jail and guest agree on.
"""

KVM_DEVICE = "/dev/kvm"

CHANNEL_FD = 3
FILE_FDS = (4, 5, 6)
"""QEMU's descriptors for the kernel, the initramfs and the disk."""

EXPORT = "/sys"
"""In the jail: a copy of its root, without /proc and devices. Otherwise it is empty."""

QEMU_EXIT_PREFIX = "\nQEMU ended with code "
MAX_OPEN_FILES = 2**20
