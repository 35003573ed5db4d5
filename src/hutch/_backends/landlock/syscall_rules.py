"""The seccomp rules that close what Landlock leaves open when there are no namespaces.

A call that a filter cannot decide from its registers goes to the guest's `supervisor`.
"""

from functools import cache

from hutch._launch.seccomp import filters
from hutch._launch.seccomp.bpf import (
    ALLOW,
    NOTIFY,
    Decision,
    argument,
    fail,
    if_any_bit,
    if_equal,
    if_null,
    if_one_of,
)
from hutch._launch.seccomp.filters import (
    ABSENT,
    AF_UNIX,
    IOPRIO_WHO_USER,
    PRIO_USER,
    REFUSE,
    UNSUPPORTED,
    Rules,
)

# Placeholders, which the guest replaces with its own ids. No process has such an id.
GUEST_PID = 0x7EADBEE1
GUEST_PROCESS_GROUP = 0x7EADBEE2
FORKER_PID = 0x7EADBEE3
PLACEHOLDERS = [GUEST_PID, GUEST_PROCESS_GROUP, FORKER_PID]

_DENIED = fail(13)  # EACCES

_EVERYONE = 0xFFFFFFFF
_AT_FDCWD = -100 & 0xFFFFFFFF
_STREAM, _SEQPACKET = 1, 5
_SOCKET_FLAGS = (0, 0o4000, 0o2000000, 0o2004000)  # non-blocking, close-on-exec
_F_SETOWN, _F_SETSIG, _F_SETOWN_EX = 8, 10, 15
_NEW_LISTENER = 0x8
_O_WRONLY, _O_RDWR, _O_EXCL = 0o1, 0o2, 0o200
_O_NOFOLLOW = {"x86_64": 0o400000, "aarch64": 0o100000}
_O_DIRECTORY = {"x86_64": 0o200000, "aarch64": 0o40000}
_TIOCGPTPEER = 0x5441
_REFUSED_IOCTLS = (
    *filters.REFUSED_IOCTLS,
    *(0x8901, 0x8902),  # choosing who gets a socket's signals
    # Changing a file through a descriptor that was opened for reading: its flags, its project,
    # its generation, and making it immutable with fs-verity or fscrypt.
    *(0x40086602, 0x40046602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613),
    # btrfs makes, snapshots, removes and seals subvolumes through such a descriptor too.
    *(0x50009401, 0x5000940E, 0x5000940F, 0x50009417, 0x50009418, 0x5000943F, 0x4008941A),
)

_FILE_ATTRIBUTES: Rules = {
    "chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utimensat": NOTIFY,
    "utime utimes futimesat file_setattr": ABSENT,  # C libraries use utimensat for all three
    "setxattr lsetxattr fsetxattr setxattrat": UNSUPPORTED,
    "removexattr lremovexattr fremovexattr removexattrat": UNSUPPORTED,
    "getxattr lgetxattr getxattrat listxattr llistxattr listxattrat": UNSUPPORTED,
    "ioctl": if_one_of(
        argument(1), _REFUSED_IOCTLS, REFUSE, if_equal(argument(1), _TIOCGPTPEER, NOTIFY, ALLOW)
    ),
}

# Were the guest to die, a listener of the code's own could let the paused calls through.
_OWN_LISTENER: Rules = {"seccomp": if_any_bit(argument(1), _NEW_LISTENER, REFUSE, ALLOW)}

# The guest attaches a parent-death pipe to each new process group.
_NEW_GROUPS: Rules = {"setsid setpgid": NOTIFY}

_HOST_WIDE_IPC: Rules = {
    "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl": ABSENT,
    "mq_open mq_unlink": ABSENT,
}


def _self_or_notify(index: int) -> Decision:
    return if_equal(argument(index), 0, ALLOW, NOTIFY)


_OTHER_PROCESSES: Rules = {
    "sched_setaffinity sched_setscheduler sched_setparam sched_setattr": _self_or_notify(0),
    "migrate_pages move_pages": _self_or_notify(0),
    "setpriority": if_equal(argument(0), PRIO_USER, REFUSE, _self_or_notify(1)),
    "ioprio_set": if_equal(argument(0), IOPRIO_WHO_USER, REFUSE, _self_or_notify(1)),
    "prlimit64": if_null(
        2,
        ALLOW,
        if_equal(argument(1), filters.RLIMIT_CORE, filters.FAKE_SUCCESS, _self_or_notify(0)),
    ),
    "pidfd_send_signal": ABSENT,  # a filter cannot tell which process a pidfd refers to
}


def _signals(*, scoped: bool) -> Rules:
    """Where Landlock keeps signals inside, only the guest and its forker are left to protect."""
    guest = (*PLACEHOLDERS, _EVERYONE)
    target = if_one_of(argument(0), guest, REFUSE, ALLOW if scoped else _self_or_notify(0))
    owner = ALLOW if scoped else if_equal(argument(1), _F_SETOWN, NOTIFY, ALLOW)
    # F_SETSIG could ask for SIGKILL, and F_SETOWN_EX keeps its target in memory.
    refused = (*filters.LEASES, _F_SETSIG, *(() if scoped else (_F_SETOWN_EX,)))
    return {
        "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo": target,
        "fcntl": if_one_of(argument(1), refused, REFUSE, owner),
    }


def _sockets(*, host_network: bool) -> Rules:
    """A datagram socket can send to any address without connecting, so none is local."""

    def of_kind(*kinds: int) -> Decision:
        types = [kind | flags for kind in kinds for flags in _SOCKET_FLAGS]
        return if_equal(
            argument(0), AF_UNIX, if_one_of(argument(1), types, ALLOW, _DENIED), _DENIED
        )

    pairs = {"socketpair": of_kind(_STREAM, _SEQPACKET)}
    if not host_network:
        return pairs | {"socket": of_kind(_STREAM), "bind connect": NOTIFY}
    # `connect` must then go unchecked, so no socket may be made that could reach a socket file.
    return pairs | {"socket": if_equal(argument(0), AF_UNIX, _DENIED, filters.INTERNET_SOCKET)}


def _deny_ioctl_only_open(flags: int, then: Decision) -> Decision:
    """Both bits open a file for ioctls alone, which Landlock allows on any path."""
    both = if_any_bit(argument(flags), _O_RDWR, _DENIED, then)
    return if_any_bit(argument(flags), _O_WRONLY, both, then)


def _shared_memory(machine: str) -> Rules:
    """The calls by which C libraries use /dev/shm. The supervisor redirects them."""

    def opening(flags: int) -> Decision:
        notify = if_any_bit(argument(flags), _O_NOFOLLOW[machine] | _O_EXCL, NOTIFY, ALLOW)
        return if_any_bit(argument(flags), _O_DIRECTORY[machine], ALLOW, notify)

    def by_path(decision: Decision) -> Decision:
        return if_equal(argument(0), _AT_FDCWD, decision, ALLOW)

    return {
        "open": _deny_ioctl_only_open(1, filters.plain_mode_if_creating(1, opening(1))),
        "openat": _deny_ioctl_only_open(2, filters.plain_mode_if_creating(2, by_path(opening(2)))),
        "link unlink": NOTIFY,
        **({} if machine == "x86_64" else {"linkat unlinkat": by_path(NOTIFY)}),
    }


@cache
def command_filter(
    *, scoped: bool, host_network: bool, machine: str = filters.THIS_MACHINE
) -> bytes:
    return filters.build(
        machine,
        *filters.EVERY_RULE,
        _FILE_ATTRIBUTES,
        _OWN_LISTENER,
        _NEW_GROUPS,
        _HOST_WIDE_IPC,
        _OTHER_PROCESSES,
        _signals(scoped=scoped),
        _sockets(host_network=host_network),
        _shared_memory(machine),
    )
