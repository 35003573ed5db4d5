"""Ways to bypass a limit that a watchdog enforces. `check` returns them, for `hutch doctor`."""

import sys

from hutch._model.operations import Spec
from hutch._model.policy import limits_of

UNSEEN_MEMORY, UNSEEN_DISK, UNCOUNTED = "unseen_memory", "unseen_disk", "uncounted"

_MEMORY = (
    "with no cgroup, code that sets out to can pass `memory` through shared memory that its "
    "short-lived children write, through enlarged socket buffers that it has closed or sent away, "
    "and through kernel objects such as pipes and epoll sets; name a cgroup in HUTCH_CGROUP"
)
_DISK = (
    "code that sets out to can pass `disk` through deleted files that its short-lived children "
    "write; put TMPDIR and HUTCH_HOME on a file system of their own, or under a quota"
)
_NO_PROC = "macOS does not show a watchdog the code's sockets, shared memory and deleted files"


def known_bypasses(spec: Spec, *, has_cgroup: bool, can_mount: bool) -> dict[str, str]:
    is_small = spec.workspace is None and limits_of(spec.policy).disk_fits_in_memory
    bypasses = {} if has_cgroup else {UNSEEN_MEMORY: _MEMORY}
    bypasses |= {} if can_mount and is_small else {UNSEEN_DISK: _DISK}
    return bypasses | ({UNCOUNTED: _NO_PROC} if sys.platform == "darwin" else {})
