"""Where this process may make cgroups without escaping a limit that it is under.

On cgroup v1 that is below its own cgroups. On v2 a cgroup that holds processes cannot give
controllers to children, unless it is the root. If the caller's cgroup was delegated, its processes
move into a leaf of it. Otherwise it needs a transient scope from systemd.

HUTCH_CGROUP names another place, as a folder (`/sys/fs/cgroup/agents`) or as a cgroup path
(`/agents`). On v1 it stands for that same cgroup path in every hierarchy.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time

from hutch._launch.cgroups.membership import (
    UNIFIED,
    CgroupMounts,
    NoCgroupError,
    cgroups_of,
    limits_in,
)
from hutch._os.cgroup import (
    MEMORY_LIMITS_V1,
    SOCKET_LIMIT,
    Cgroup,
    CgroupV1,
    CgroupV2,
    field,
    write,
)
from hutch._os.kernel_files import read
from hutch._os.locked_dirs import create_locked, remove_cgroups, sweep

_NEEDED_ON_V1 = ("pids", "memory", "cpuacct")
_LEAF = "/hutch-caller"
_MOVE_TRIES = 100
_NAME_ONE = "name a delegated cgroup in HUTCH_CGROUP"


class CgroupTree:
    """Locked cgroups, one in each hierarchy, that sandboxes' cgroups are made in.

    Whoever gets one closes `locks` and removes `paths` in the end.
    """

    version: int

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.locks: list[int] = []
        self.limits_cpu = False

    @staticmethod
    def acquire() -> CgroupTree:
        """Remove stale trees, then create and lock a new one, or raise `NoCgroupError`."""
        named = os.environ.get("HUTCH_CGROUP")
        try:
            own, mounts = cgroups_of("self"), CgroupMounts()
            place = mounts.cgroup_path(named) if named else None
            if "memory" in own:
                return _TreeV1(mounts, dict.fromkeys(own, place) if place else own)
            if UNIFIED not in own:
                raise NoCgroupError("this kernel has no memory cgroups")
            if not place:
                return _tree_near_caller(mounts, own[UNIFIED])
            folder = mounts.folder(UNIFIED, place)
            _check_can_move(mounts, own[UNIFIED], place)
            return _TreeV2(folder)
        except (NoCgroupError, OSError) as error:
            if not named:
                raise NoCgroupError(_advice(error)) from error
            from hutch._model.errors import BackendError

            raise BackendError(
                f"HUTCH_CGROUP={named} cannot be used: {_advice(error)}; or unset the variable"
            ) from error

    @staticmethod
    def in_scope(pid: int) -> CgroupTree:
        """Create a tree in the scope that `scope_command` gave to `pid`, which is alone there.

        Unless the caller is root, only descendants of `pid` can join the cgroups of that tree.
        """
        try:
            scope = CgroupMounts().folder(UNIFIED, cgroups_of(str(pid)).get(UNIFIED, ""))
            alone = read(scope + "/cgroup.procs").split() == [b"%d" % pid]
            if not alone or not scope.endswith(".scope") or pid == os.getpid():
                raise NoCgroupError("systemd-run gave hutch's helper no scope of its own")
            os.mkdir(scope + "/helper")
            write(scope + "/helper/cgroup.procs", b"%d" % pid)
            return _TreeV2(scope)
        except OSError as error:
            raise NoCgroupError(_advice(error)) from error

    def create(
        self, *, memory: int | None, cpus: float | None, processes: int | None, nested: bool
    ) -> Cgroup:
        """Make a sandbox's cgroup. Processes join its children if `nested`, and otherwise itself.

        None means no limit. `cpus` has no effect unless `limits_cpu`.
        """
        raise NotImplementedError

    def _create_locked_in(self, parent: str) -> str:
        sweep(parent, remove_cgroups)
        try:
            path, lock = create_locked(parent)
        except OSError as error:
            error.filename = parent  # rather than a random name in it
            raise
        self.paths.append(path)
        self.locks.append(lock)
        return path

    def _roll_back(self) -> None:
        for path, lock in zip(self.paths, self.locks, strict=True):
            os.close(lock)
            remove_cgroups(path)


class _TreeV1(CgroupTree):
    version = 1

    def __init__(self, mounts: CgroupMounts, places: dict[str, str]) -> None:
        super().__init__()
        locked: dict[str, str] = {}

        def lock_for(controller: str) -> str:
            if controller not in places:
                raise NoCgroupError(f"the {controller} controller is not mounted; mount it")
            parent = mounts.folder(controller, places[controller])
            if parent not in locked:
                locked[parent] = self._create_locked_in(parent)
            return locked[parent]

        try:
            self._pids, self._memory, self._cpuacct = map(lock_for, _NEEDED_ON_V1)
            self._prepare_memory()
        except BaseException:
            self._roll_back()
            raise
        try:
            self._cpu = lock_for("cpu")
        except (NoCgroupError, OSError):
            return
        self.limits_cpu = os.path.exists(self._cpu + "/cpu.cfs_quota_us")

    def _prepare_memory(self) -> None:
        """New cgroups copy these settings from their parent."""
        write(self._memory + "/memory.swappiness", b"0")
        if not int(read(self._memory + "/memory.use_hierarchy")):
            write(self._memory + "/memory.use_hierarchy", b"1")
        if field(read(self._memory + "/memory.oom_control"), b"oom_kill_disable"):
            write(self._memory + "/memory.oom_control", b"0")
        self._limits = [name for name in MEMORY_LIMITS_V1 if os.path.exists(self._memory + name)]
        if SOCKET_LIMIT in self._limits:
            # The kernel patches itself when the first such cgroup comes and when the last goes.
            write(self._memory + SOCKET_LIMIT, b"-1")

    def create(
        self, *, memory: int | None, cpus: float | None, processes: int | None, nested: bool
    ) -> Cgroup:
        cpu = self._cpu if self.limits_cpu and cpus is not None else None
        cgroup = CgroupV1(
            None, self._limits, pids=self._pids, memory=self._memory, cpuacct=self._cpuacct, cpu=cpu
        )
        try:
            cgroup.limit(memory, cpus, processes)
        except BaseException:
            cgroup.remove()
            raise
        return cgroup


class _TreeV2(CgroupTree):
    version = 2

    def __init__(self, parent: str, *, may_move_processes: bool = False) -> None:
        super().__init__()
        try:
            # Lock first: a place that this user cannot write to is then left as it was.
            path = self._create_locked_in(parent)
            _enable_controllers(parent, may_move_processes=may_move_processes)
            _enable_controllers(path)
            if os.path.exists(path + "/memory.swap.max"):
                write(path + "/memory.swap.max", b"0")  # holds for everything below
        except BaseException:
            self._roll_back()
            raise
        self.limits_cpu = os.path.exists(path + "/cpu.max")

    def create(
        self, *, memory: int | None, cpus: float | None, processes: int | None, nested: bool
    ) -> Cgroup:
        cgroup = CgroupV2(None, self.paths[0])
        try:
            cgroup.limit(memory, cpus if self.limits_cpu else None, processes, nested=nested)
        except BaseException:
            cgroup.remove()
            raise
        return cgroup


def may_need_scope() -> bool:
    """Whether this is cgroup v2 under systemd."""
    return all(map(os.path.exists, ("/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers")))


def _tree_near_caller(mounts: CgroupMounts, own: str) -> CgroupTree:
    """A tree in the root cgroup, or in a delegated one, under all of the caller's limits."""
    folder = mounts.folder(UNIFIED, own)
    if not os.path.exists(folder + "/cgroup.type"):  # which only the root lacks
        return _TreeV2(folder)
    top = os.path.dirname(own) if own.endswith(_LEAF) else _delegated_cgroup(mounts, own)
    if top != own and (limits := limits_in(folder)):
        raise NoCgroupError(
            f"a cgroup beside {own} would escape its {', '.join(limits)}; {_NAME_ONE}"
        )
    return _TreeV2(mounts.folder(UNIFIED, top), may_move_processes=top == own)


def _delegated_cgroup(mounts: CgroupMounts, own: str) -> str:
    """`own` or its parent, if that was delegated."""
    if may_need_scope():
        from hutch._launch.cgroups import systemd

        if top := systemd.delegated_cgroup(own):
            return top
    # Without systemd, infer delegation: the user owns this file, and not the parent's.
    here, above = (
        os.stat(mounts.folder(UNIFIED, cgroup) + "/cgroup.subtree_control").st_uid
        for cgroup in (own, os.path.dirname(own))
    )
    if here == os.geteuid() != above:
        return own
    raise NoCgroupError(f"the cgroup {own} was not delegated to this program; {_NAME_ONE}")


def _move_to_leaf(folder: str) -> None:
    """Move a cgroup's processes into a leaf of it: the caller, and its parent or its workers."""
    os.makedirs(folder + _LEAF, exist_ok=True)
    for _ in range(_MOVE_TRIES):
        for pid in read(folder + "/cgroup.procs").split():
            with contextlib.suppress(ProcessLookupError):
                write(folder + _LEAF + "/cgroup.procs", pid)
        if not read(folder + "/cgroup.procs"):
            return
        time.sleep(0.01)  # one has forked meanwhile, or is exiting and cannot be moved


def _enable_controllers(folder: str, *, may_move_processes: bool = False) -> None:
    """Give the children of a v2 cgroup memory and pids, and cpu if that can be had."""
    control = folder + "/cgroup.subtree_control"
    offered, enabled = read(folder + "/cgroup.controllers").split(), read(control).split()
    for controller in ("memory", "pids"):
        if controller.encode() not in offered:
            raise NoCgroupError(
                f"{folder} has no {controller} controller; write +{controller} to its parent's "
                "cgroup.subtree_control, or set Delegate=yes on its systemd unit"
            )
    if b"memory" not in enabled or b"pids" not in enabled:
        if may_move_processes:
            _move_to_leaf(folder)
        try:
            # Together: pids alone would be accepted beside processes, and make the cgroup threaded.
            write(control, b"+memory +pids")
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise NoCgroupError(
                f"{folder} holds processes, so it cannot give controllers to children; "
                "move them into a cgroup below it, or name an empty cgroup"
            ) from error
    if b"cpu" in offered and b"cpu" not in enabled:
        try:
            write(control, b"+cpu")
        except OSError as error:
            if error.errno != errno.EINVAL:  # real-time processes are in the way
                raise


def _check_can_move(mounts: CgroupMounts, source: str, target: str) -> None:
    """On v2, moving a process needs write access to the common ancestor of both cgroups."""
    procs = mounts.folder(UNIFIED, os.path.commonpath((source, target))) + "/cgroup.procs"
    if not os.access(procs, os.W_OK, effective_ids=True):
        raise NoCgroupError(
            f"moving a process there from {source} takes write access to {procs}; start this "
            "program inside the subtree that was delegated to its user, on a writable mount"
        )


def _advice(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    cause = f"{error.filename}: {error.strerror}"
    if error.errno == errno.EROFS:
        return f"{cause}; mount the cgroup file system writable"
    return f"{cause}; name an ordinary cgroup that was delegated to this user in HUTCH_CGROUP"
