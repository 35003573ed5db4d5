"""What systemd offers a caller on cgroup v2: its own delegated unit, or a scope for the broker.

A scope lies outside the caller's unit. So it is used only if every cgroup that the broker would
leave is known to restrict nothing.
"""

from __future__ import annotations

import os
import re
import subprocess
from functools import cache

from hutch._launch.cgroups.membership import (
    UNIFIED,
    CgroupMounts,
    NoCgroupError,
    cgroups_of,
    limits_in,
)
from hutch._launch.programs.runtimes import which

Unit = dict[str, str]

# BPF programs enforce these. No file shows them, and listing them takes CAP_NET_ADMIN.
_FILTERS = (
    *("IPAddressDeny", "IPIngressFilterPath", "IPEgressFilterPath", "SocketBindDeny"),
    *("RestrictNetworkInterfaces", "RestrictFileSystems", "DevicePolicy", "DeviceAllow"),
    "BPFProgram",
)
_UNSET = ("", "~", "auto")  # "~" is an empty deny list
_PROPERTIES = (
    *("Id", "ControlGroup", "Slice", "TasksMax", "ActiveState"),
    *("Delegate", "DelegateSubgroup", "KillMode", "OOMPolicy"),
    *_FILTERS,
)
_BLANK_UNIT = "hutch-defaults.scope"  # there is none, so it shows the manager's defaults
_UNIT_NAME = re.compile(r"[\w:.\\-]+(@[\w:.@\\-]+)?\.(slice|service|scope)", re.ASCII)
_IN_UNPRIVILEGED_MANAGER = re.compile(r"/user@[1-9]\d*\.service/")
_TIMEOUT = 30


def delegated_cgroup(own: str) -> str | None:
    """The cgroup of the unit that the caller runs in. Raises unless hutch may divide it.

    None if systemd cannot be asked, or did not put the caller where it is. Slurm's scope is
    delegated too, but to Slurm, whose jobs lie deeper in it.
    """
    try:
        units = units_above(own)
    except NoCgroupError:
        return None
    parent, name = os.path.split(own)
    top = parent if name and units.get(parent, {}).get("DelegateSubgroup") == name else own
    if (unit := units.get(top)) is None or unit["Id"].endswith(".slice"):
        return None
    if problem := _why_not_divisible(unit, own):
        raise NoCgroupError(f"{unit['Id']} {problem}")
    return top


def _why_not_divisible(unit: Unit, own: str) -> str | None:
    is_service = unit["Id"].endswith(".service")
    if unit.get("Delegate") != "yes":
        fix = "add Delegate=yes to it" if is_service else "run this in a unit with Delegate=yes"
        return f"is not delegated; {fix}"
    if unit.get("OOMPolicy", "continue") != "continue":
        return "would stop when a sandbox runs out of memory; set OOMPolicy=continue"
    if unit.get("RestrictFileSystems", "") not in _UNSET:
        return "has RestrictFileSystems=, which does not hold in a cgroup below it"
    if is_service and unit["ControlGroup"] == own:
        # Once it has given controllers to children, systemd can start no process in this cgroup.
        if unit.get("KillMode") in ("process", "none"):
            return "could not restart if its cgroup were divided; set KillMode=mixed"
        if unit["ActiveState"] == "activating" and " pid=0 " in _show(
            own, ["ExecStart"], unit["Id"]
        ):
            return "could not start its next command if its cgroup were divided; run hutch last"
    return None


def scope_command(argv: list[str]) -> list[str]:
    """A command that runs `argv`, with the same pid, in a delegated scope. It needs no variables.

    Raises `NoCgroupError` if there is no manager to ask, or the scope would escape something.
    """
    own = cgroups_of("self").get(UNIFIED, "/")
    command = _command("systemd-run", user=os.geteuid() != 0 or _is_in_own_manager(own))
    units = units_above(own)
    slice_name, destination = _destination(own, units)
    try:
        tasks = _check_nothing_is_escaped(own, destination, units)
    except OSError as error:
        raise NoCgroupError(f"the limits that a scope would escape are unknown ({error})") from None
    # No OOMPolicy: scopes reject it before systemd 253, and from then on Delegate implies
    # `continue`.
    command += ["--scope", "--quiet", "--collect", "--no-ask-password", "--description=hutch"]
    command += ["--property=Delegate=yes", f"--property=TasksMax={tasks}"]
    if slice_name:
        command.append(f"--slice={slice_name}")
    if any("$" in word for word in argv) and _version() >= 254:
        command.append("--expand-environment=no")  # older ones neither expand nor know this
    return [*command, "--", *argv]


def _destination(own: str, units: dict[str, Unit]) -> tuple[str | None, str]:
    """The slice to ask for, if it can be the caller's own, and a cgroup above the scope."""
    if os.geteuid() != 0 and not _is_in_own_manager(own):
        for cgroup, unit in units.items():
            if unit["Id"] == _user_manager():
                return None, cgroup
    for cgroup in _with_ancestors(own):
        if cgroup in units and not units[cgroup]["Id"].endswith(".slice"):
            return units[cgroup]["Slice"], os.path.dirname(cgroup)
    return None, "/"


def _check_nothing_is_escaped(own: str, destination: str, units: dict[str, Unit]) -> str:
    """Returns the TasksMax for the scope.

    systemd gives nearly every unit the same default. That was not set for the caller, and the
    scope gets it too.
    """
    mounts, tasks, unknown = CgroupMounts(), "infinity", None
    for cgroup in _with_ancestors(own):
        if cgroup != own and cgroup in _with_ancestors(destination):
            break
        folder = mounts.folder(UNIFIED, cgroup)
        if not os.path.exists(folder + "/cgroup.type"):  # the root, whose filters hold everywhere
            break
        limits, unit = limits_in(folder), units.get(cgroup, {})
        if limits.get("pids.max") == units[_BLANK_UNIT]["TasksMax"]:
            tasks = limits.pop("pids.max")
        filters = [f"{name}=" for name in _FILTERS if unit.get(name, "") not in _UNSET]
        if escaped := [*limits, *filters]:
            owner = unit.get("Id", cgroup)
            raise NoCgroupError(f"a scope would escape {', '.join(escaped)} of {owner}")
        # Slurm, for one, attaches device filters. An unprivileged manager's programs cannot.
        if not unit and not _IN_UNPRIVILEGED_MANAGER.search(cgroup):
            unknown = cgroup
    if unknown:
        raise NoCgroupError(f"a scope would leave {unknown}, which systemd does not manage")
    return tasks


@cache
def units_above(own: str) -> dict[str, Unit]:
    """The units that hold the cgroup `own`, and the user's manager, each under its cgroup."""
    # systemd puts "_" before a name that could be taken for a control file.
    names = [name.removeprefix("_") for name in own.split("/")]
    if _is_in_own_manager(own):
        names = names[names.index(_user_manager()) + 1 :]
    elif os.geteuid() != 0:
        names.append(_user_manager())
    units = {}
    shown = _show(own, _PROPERTIES, *filter(_UNIT_NAME.fullmatch, names), _BLANK_UNIT)
    for block in shown.strip().split("\n\n"):
        unit = dict(line.partition("=")[::2] for line in block.split("\n"))
        units[unit.get("ControlGroup") or unit.get("Id", "")] = unit
    if "TasksMax" not in units.get(_BLANK_UNIT, ()):
        raise NoCgroupError("systemctl's answer cannot be read")
    return units


def _show(own: str, properties: tuple[str, ...] | list[str], *names: str) -> str:
    """Ask the manager that the cgroup `own` belongs to."""
    command = _command("systemctl", user=_is_in_own_manager(own))
    return _output([*command, "show", f"--property={','.join(properties)}", "--", *names])


def _version() -> int:
    banner = _output([*_command("systemd-run", user=False), "--version"])
    return int(banner.split()[1][:3])  # systemd 257~rc1 (...)


def _output(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoCgroupError(f"systemd cannot be asked ({type(error).__name__})") from error
    # Not the exit status alone, which reads 0 if the caller ignores SIGCHLD.
    if done.returncode or not done.stdout:
        raise NoCgroupError(f"systemd cannot be asked ({os.fsdecode(done.stderr).strip()})")
    return os.fsdecode(done.stdout)


def _command(name: str, *, user: bool) -> list[str]:
    """One of systemd's programs, set to talk to the system's manager or to this user's."""
    program = which(name, os.pathsep.join(["/usr/bin", "/bin", *os.get_exec_path()]))
    if program is None:
        raise NoCgroupError(f"{name} is not installed")
    if not user:
        return [program]
    # After `su` the variable names another user's folder, and under cron it is not set.
    for folder in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), f"/run/user/{os.geteuid()}")):
        try:
            if os.stat(folder + "/systemd/private").st_uid == os.geteuid():
                return ["/usr/bin/env", f"XDG_RUNTIME_DIR={folder}", program, "--user"]
        except OSError:
            continue
    raise NoCgroupError("this user has no systemd manager to start a scope")


def _user_manager() -> str:
    return f"user@{os.geteuid()}.service"


def _is_in_own_manager(cgroup: str) -> bool:
    return f"/{_user_manager()}/" in cgroup


def _with_ancestors(cgroup: str) -> list[str]:
    """`cgroup` and all above it, the nearest first."""
    parent = os.path.dirname(cgroup)
    return [cgroup] if parent == cgroup else [cgroup, *_with_ancestors(parent)]
