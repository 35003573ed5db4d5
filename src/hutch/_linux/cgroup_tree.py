"""Where this process may make cgroups. The caller itself is never moved.

On cgroup v1 that is below its own cgroups. On v2 a cgroup that holds processes cannot give
controllers to children, unless it is the root, so it usually takes a systemd scope.

HUTCH_CGROUP names another place, as a folder (`/sys/fs/cgroup/agents`) or as a cgroup path
(`/agents`). On v1 it stands for that same cgroup path in every hierarchy.
"""

from __future__ import annotations

import errno
import os

from hutch._linux.cgroup import (
    MEMORY_LIMITS_V1,
    SOCKET_LIMIT,
    Cgroup,
    CgroupV1,
    CgroupV2,
    field,
    read,
    write,
)
from hutch._linux.claims import claim, remove_cgroups, sweep

SCOPE_ENVIRONMENT = ("XDG_RUNTIME_DIR",)
"""The caller's variables that `scope_command` needs."""

_UNIFIED = ""  # /proc/PID/cgroup lists no controller for the v2 hierarchy
_NEEDED_ON_V1 = ("pids", "memory", "cpuacct")


class _UnusableError(Exception):
    """Why cgroups cannot be made in some place, and what would change that."""


class CgroupTree:
    """Claimed cgroups, one in each hierarchy, that sandboxes' cgroups are made in.

    Whoever gets one closes `locks` and removes `paths` in the end.
    """

    version: int

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.locks: list[int] = []
        self.limits_cpu = False

    @staticmethod
    def claim() -> CgroupTree | None:
        """Sweep what dead owners left and claim a tree. None if there is no place for one."""
        named = os.environ.get("HUTCH_CGROUP")
        try:
            own, mounts = _cgroups_of("self"), _Mounts()
            place = mounts.cgroup_path(named) if named else None
            if "memory" in own:
                return _TreeV1(mounts, dict.fromkeys(own, place) if place else own)
            if _UNIFIED not in own:
                raise _UnusableError("this kernel has no memory cgroups; unset the variable")
            folder = mounts.folder(_UNIFIED, place or own[_UNIFIED])
            if place:
                _check_way_in(mounts, own[_UNIFIED], place)
            elif os.path.exists(folder + "/cgroup.type"):  # which only the root lacks
                return None
            return _TreeV2(folder)
        except (_UnusableError, OSError) as error:
            if not named:
                return None
            from hutch._model.errors import BackendError

            raise BackendError(f"HUTCH_CGROUP={named} cannot be used: {_advice(error)}") from error

    @staticmethod
    def in_scope(pid: int) -> CgroupTree | None:
        """Claim a tree in the scope that `scope_command` gave to `pid`, which is alone there.

        Unless the caller is root, only descendants of `pid` can join the cgroups of that tree.
        """
        try:
            scope = _Mounts().folder(_UNIFIED, _cgroups_of(str(pid)).get(_UNIFIED, ""))
            alone = read(scope + "/cgroup.procs").split() == [b"%d" % pid]
            if not alone or not scope.endswith(".scope") or pid == os.getpid():
                return None
            os.mkdir(scope + "/helper")
            write(scope + "/helper/cgroup.procs", b"%d" % pid)
            return _TreeV2(scope)
        except (_UnusableError, OSError):
            return None

    def create(
        self, *, memory: int | None, cpus: float | None, processes: int | None, nested: bool
    ) -> Cgroup:
        """Make a sandbox's cgroup. Processes join its children if `nested`, and otherwise itself.

        None means no limit. `cpus` has no effect unless `limits_cpu`.
        """
        raise NotImplementedError

    def _claim_in(self, parent: str) -> str:
        sweep(parent, remove_cgroups)
        path, lock = claim(parent)
        self.paths.append(path)
        self.locks.append(lock)
        return path

    def _abandon(self) -> None:
        for path, lock in zip(self.paths, self.locks, strict=True):
            os.close(lock)
            remove_cgroups(path)


class _TreeV1(CgroupTree):
    version = 1

    def __init__(self, mounts: _Mounts, places: dict[str, str]) -> None:
        super().__init__()
        claimed: dict[str, str] = {}

        def claim_for(controller: str) -> str:
            if controller not in places:
                raise _UnusableError(f"the {controller} controller is not mounted; mount it")
            parent = mounts.folder(controller, places[controller])
            if parent not in claimed:
                claimed[parent] = self._claim_in(parent)
            return claimed[parent]

        try:
            self._pids, self._memory, self._cpuacct = map(claim_for, _NEEDED_ON_V1)
            self._prepare_memory()
        except BaseException:
            self._abandon()
            raise
        try:
            self._cpu = claim_for("cpu")
        except (_UnusableError, OSError):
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

    def __init__(self, parent: str) -> None:
        super().__init__()
        try:
            # Claim first: a place that this user cannot write to is then left as it was.
            path = self._claim_in(parent)
            _enable_controllers(parent)
            _enable_controllers(path)
            if os.path.exists(path + "/memory.swap.max"):
                write(path + "/memory.swap.max", b"0")  # holds for everything below
        except BaseException:
            self._abandon()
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


def scope_command() -> list[str] | None:
    """The words to put before a command to run it, with the same pid, in a delegated scope.

    None unless this is cgroup v2 under a systemd that this user can reach.
    """
    if not may_need_scope():
        return None
    program = next(filter(os.path.exists, ("/usr/bin/systemd-run", "/bin/systemd-run")), None)
    if program is None:
        import shutil

        program = shutil.which("systemd-run")
    command = _reach_manager(program) if program else None
    if program is None or command is None:
        return None
    # No OOMPolicy: scopes reject it before systemd 253, and from then on Delegate implies
    # `continue`. The default TasksMax would be shared by all sandboxes, which have their own.
    command += ["--scope", "--quiet", "--collect", "--no-ask-password", "--description=hutch"]
    command += ["--property=Delegate=yes", "--property=TasksMax=infinity"]
    if _systemd_version(program) >= 254:  # older ones neither expand `$` in a scope nor know this
        command.append("--expand-environment=no")
    return [*command, "--"]


def _reach_manager(program: str) -> list[str] | None:
    user = os.geteuid()
    if user == 0:
        return [program] if os.path.exists("/run/systemd/private") else None
    # After `su` the variable names another user's folder, and under cron it is not set.
    inherited = os.environ.get("XDG_RUNTIME_DIR")
    for folder in filter(None, (inherited, f"/run/user/{user}")):
        try:
            if os.stat(folder + "/systemd/private").st_uid != user:
                continue
        except OSError:
            continue
        setting = [] if folder == inherited else ["/usr/bin/env", f"XDG_RUNTIME_DIR={folder}"]
        return [*setting, program, "--user"]
    return None


def _systemd_version(program: str) -> int:
    import subprocess

    try:
        banner = subprocess.run([program, "--version"], capture_output=True, env={}).stdout
        return int(banner.split()[1][:3])  # systemd 257~rc1 (...)
    except (OSError, IndexError, ValueError):
        return 0


def _enable_controllers(folder: str) -> None:
    """Give the children of a v2 cgroup memory and pids, and cpu if that can be had."""
    control = folder + "/cgroup.subtree_control"
    offered, enabled = read(folder + "/cgroup.controllers").split(), read(control).split()
    for controller in ("memory", "pids"):
        if controller.encode() not in offered:
            raise _UnusableError(
                f"{folder} has no {controller} controller; write +{controller} to its parent's "
                "cgroup.subtree_control, or set Delegate=yes on its systemd unit"
            )
    if b"memory" not in enabled or b"pids" not in enabled:
        try:
            # Together: pids alone would be accepted beside processes, and make the cgroup threaded.
            write(control, b"+memory +pids")
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise _UnusableError(
                f"{folder} holds processes, so it cannot give controllers to children; "
                "move them into a cgroup below it, or name an empty cgroup"
            ) from error
    if b"cpu" in offered and b"cpu" not in enabled:
        try:
            write(control, b"+cpu")
        except OSError as error:
            if error.errno != errno.EINVAL:  # real-time processes are in the way
                raise


def _check_way_in(mounts: _Mounts, source: str, target: str) -> None:
    """On v2, a move takes the right to write to the nearest cgroup above both of its ends."""
    procs = mounts.folder(_UNIFIED, os.path.commonpath((source, target))) + "/cgroup.procs"
    if not os.access(procs, os.W_OK, effective_ids=True):
        raise _UnusableError(
            f"moving a process there from {source} takes write access to {procs}; start this "
            "program inside the subtree that was delegated to its user, on a writable mount"
        )


def _advice(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    cause = f"{error.filename}: {error.strerror}"
    if error.errno == errno.EROFS:
        return f"{cause}; mount the cgroup file system writable, or unset the variable"
    return f"{cause}; name an ordinary cgroup that was delegated to this user"


def _cgroups_of(process: str) -> dict[str, str]:
    """A process's cgroup path for each controller."""
    cgroups = {}
    for line in os.fsdecode(read(f"/proc/{process}/cgroup")).split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        cgroups.update(dict.fromkeys(controllers.split(","), path))
    return cgroups


class _Mounts:
    """Translates between cgroup paths and folders: a mount may show only part of a hierarchy."""

    def __init__(self) -> None:
        # Of each mount, the newest first: its controllers, its root cgroup, where it is, its device
        self._mounts: list[tuple[list[str], str, str, int]] = []
        for line in reversed(os.fsdecode(read("/proc/self/mountinfo")).split("\n")):
            mount, is_cgroup, rest = line.partition(" - cgroup")
            if is_cgroup:
                _, _, number, root, point, *_ = mount.split(" ")
                controllers = [_UNIFIED] if rest[0] == "2" else rest.split(" ")[-1].split(",")
                device = os.makedev(*map(int, number.split(":")))
                self._mounts.append((controllers, _unescape(root), _unescape(point), device))

    def folder(self, controller: str, cgroup: str) -> str:
        missing = None
        for controllers, root, point, device in self._mounts:
            if controller in controllers and (rest := _below(root, cgroup)) is not None:
                try:
                    # Another mount may cover this one.
                    if os.stat(point + rest).st_dev == device:
                        return point + rest
                except FileNotFoundError:
                    missing = point + rest
        if missing:
            raise _UnusableError(f"{missing} does not exist; create it and give it to this user")
        raise _UnusableError(
            f"no mount shows {cgroup} in the {controller or 'unified'} hierarchy; "
            "mount that, or unset the variable"
        )

    def cgroup_path(self, name: str) -> str:
        """The cgroup that `name` means, be it a folder or already a cgroup path."""
        path = os.path.normpath("/" + name.lstrip("/"))
        folder = os.path.realpath(path)  # on v1, `cpu` is often a link to `cpu,cpuacct`
        for _, root, point, _ in self._mounts:
            if (rest := _below(point, folder)) is not None:
                return root.rstrip("/") + rest or "/"
        return path


def _below(top: str, path: str) -> str | None:
    """What is left of `path` after `top`: "" or "/more". None if it lies elsewhere."""
    top, path = top.rstrip("/"), path.rstrip("/")
    rest = path[len(top) :]
    # A cgroup outside this cgroup namespace is spelled with "..".
    if (path + "/").startswith(top + "/") and ".." not in rest.split("/"):
        return rest
    return None


def _unescape(text: str) -> str:
    """Undo the octal escapes, such as `\\040`, of /proc/self/mountinfo."""
    first, *escaped = text.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped)
