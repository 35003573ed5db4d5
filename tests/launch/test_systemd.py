"""Callers in real units, login sessions and Slurm jobs. Only for `tests/vm/run --as root`."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from support_needs import require_backend

from hutch.testing._expect import eventually

pytestmark = pytest.mark.skipif(
    os.environ.get("HUTCH_VM_SETTING") != "root"
    or not os.path.exists("/sys/fs/cgroup/cgroup.controllers"),
    reason="changes systemd's units, so it needs the root setting of tests/vm/run on cgroup v2",
)
both_users = pytest.mark.parametrize("user", ["root", "tester"])

# Runs some code, and reports where it and hutch's helpers were. `start` is its own first cgroup.
CALLER = """
import json, os, sys
from pathlib import Path

def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")

def descendants(pid):
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in listing.read_text().split():
            yield child
            yield from descendants(child)

def places():
    while True:
        try:
            return sorted(set(map(cgroup_of, descendants("self"))))
        except (FileNotFoundError, ProcessLookupError):
            pass

report = {"start": cgroup_of("self")}
import hutch
code, options = json.loads(bytes.fromhex(sys.argv[1]))
with hutch.Sandbox(**options) as box:
    result = box.run(code, timeout=60)
    report |= {"places": places(), "end": cgroup_of("self")}
report |= {"status": result.status, "stdout": result.stdout, "cgroup": "cpus" in result.enforced}
if not report["cgroup"]:
    try:
        hutch.run("", **options, cpus=1)
    except hutch.HutchError as error:
        report["why"] = str(error)
print(json.dumps(report))
"""

# Only the decisions, which is much quicker under emulation.
TRY_SCOPE = """
import subprocess
from hutch._launch.cgroups.systemd import NoCgroupError, scope_command
report = "c=$(cut -d: -f3 /proc/self/cgroup); echo $c $(cat /sys/fs/cgroup$c/pids.max)"
try:
    subprocess.run(scope_command(["/bin/sh", "-c", report]), check=True)
except NoCgroupError as error:
    print(error)
"""
TRY_CLAIM = """
import os
from hutch._launch.cgroups.cgroup_tree import CgroupTree, NoCgroupError
try:
    print("claimed in", os.path.dirname(*CgroupTree.acquire().paths))
except NoCgroupError as error:
    print(error)
"""
WORKERS = f"""
import os
is_parent = all(os.fork() for _ in range(3))
{TRY_CLAIM}
for _ in range(3 * is_parent):
    os.wait()
"""
HOG = "data = b'x' * (400 << 20); print('survived')"

SIOCSIFADDR = 0x8916
SLURM_CONF = """
ClusterName=hutch
SlurmctldHost=hutch-vm
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=hutch-vm CPUs=2 RealMemory=1500
PartitionName=all Nodes=ALL Default=YES
"""


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def service(user, *settings):
    """A command prefix, as are the next two."""
    start = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", "--unit=caller"]
    return [*start, "--service-type=exec", *(f"-p{each}" for each in (f"User={user}", *settings))]


def session(user):
    return ["runuser", "--login", user, "--shell", "/bin/sh", "--", "-c", 'exec "$@"', "sh"]


def user_scope(*settings):
    """As a desktop starts a terminal."""
    start = ["systemd-run", "--user", "--scope", "--quiet", "--collect"]
    return [*session("tester"), *start, *(f"-p{each}" for each in settings)]


def script(text):
    """In a file, since systemd rewrites `$` and `%` in arguments."""
    path = Path(f"/run/hutch-test-{hash(text):x}.py")
    path.write_text(text)
    return [sys.executable, str(path)]


def call(prefix, code="", **options):
    job = json.dumps([code, {"backend": "native", **options}]).encode().hex()
    return json.loads(output(*prefix, *script(CALLER), job))


def stayed_below(cgroup, report):
    assert report["places"]
    return all(f"{place}/".startswith(f"{cgroup}/") for place in report["places"])


@pytest.fixture(scope="module", autouse=True)
def _user_manager():
    """Without it an ordinary user has no scope to escape to. It stops with the last session."""
    output("loginctl", "enable-linger", "tester")
    output("systemctl", "start", "user@1000.service")


@pytest.fixture
def listener():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(30)
        yield listener


def sends_to(listener):
    return f"""
import socket
try:
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"hello", {listener.getsockname()})
except PermissionError:
    print("filtered")"""


@pytest.fixture
def limited_slice():
    output("systemctl", "set-property", "--runtime", "agents.slice", "IPAddressDeny=any")
    return "agents.slice"


@pytest.fixture(scope="module")
def slurm():
    # It resolves no name on a machine whose only address is 127.0.0.1.
    with socket.socket() as any_socket:
        alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(any_socket, SIOCSIFADDR, alias)
    Path("/etc/slurm/slurm.conf").write_text(SLURM_CONF)
    Path("/etc/slurm/cgroup.conf").write_text("ConstrainRAMSpace=yes\nConstrainDevices=yes\n")
    daemons = ("munge", "slurmctld", "slurmd")
    for daemon in daemons:
        output("systemctl", "start", "--job-mode=ignore-dependencies", daemon)
    eventually(lambda: output("sinfo", "--noheader", "--format=%t") == "idle", "Slurm is not up")
    yield
    output("systemctl", "stop", *daemons)


@both_users
def test_a_login_session_gets_a_scope_in_its_own_slice(user, listener):
    report = call(session(user), sends_to(listener), network="host")
    assert "/session-" in report["start"]
    assert (report["cgroup"], report["end"]) == (True, report["start"])
    assert stayed_below(os.path.dirname(report["start"]), report)
    assert listener.recv(5) == b"hello"


@both_users
def test_code_cannot_escape_a_services_memory_limit(user):
    report = call(service(user, "MemoryMax=250M", "OOMPolicy=continue"), HOG, memory="1g")
    assert report["stdout"] == ""
    assert stayed_below("/system.slice/caller.service", report)
    assert "would escape memory.max of caller.service" in report["why"]


@both_users
@pytest.mark.parametrize("delegate", ["no", "yes"])
def test_code_cannot_escape_a_services_address_filter(user, delegate, listener):
    prefix = service(user, "IPAddressDeny=any", f"Delegate={delegate}")
    report = call(prefix, sends_to(listener), network="host")
    assert report["stdout"] == "filtered\n"
    assert report["cgroup"] == (delegate == "yes")


@both_users
def test_every_restriction_of_a_service_rules_out_a_scope(user):
    restrictions = {
        "MemoryHigh=1G": "memory.high",
        "MemorySwapMax=0": "memory.swap.max",
        "CPUQuota=150%": "cpu.max",
        "AllowedCPUs=0-1": "cpuset.cpus",
        "TasksMax=100": "pids.max",
        "IOWriteBandwidthMax=/dev/nvme0n1 1G": "io.max",
        "IPAddressDeny=127.0.0.2": "IPAddressDeny=",
        "SocketBindDeny=any": "SocketBindDeny=",
        "RestrictNetworkInterfaces=lo": "RestrictNetworkInterfaces=",
        "DevicePolicy=closed": "DevicePolicy=",
        "DeviceAllow=/dev/null rw": "DeviceAllow=",
    }
    said = output(*service(user, *restrictions), *script(TRY_SCOPE))
    assert [name for name in restrictions.values() if name not in said] == []


@both_users
def test_the_default_task_limit_passes_to_the_scope(user):
    default = output("systemctl", "show", "--value", "--property=DefaultTasksMax")
    scope, tasks = output(*service(user), *script(TRY_SCOPE)).split()
    assert scope.endswith(".scope")
    assert tasks == default != "infinity"


def test_roots_scope_stays_under_its_slices_filter(limited_slice, listener):
    report = call(service("root", f"Slice={limited_slice}"), sends_to(listener), network="host")
    assert (report["cgroup"], report["stdout"]) == (True, "filtered\n")
    assert stayed_below(f"/{limited_slice}", report)


def test_a_users_scope_does_not_leave_a_filtered_slice(limited_slice):
    said = output(*service("tester", f"Slice={limited_slice}"), *script(TRY_SCOPE))
    assert said == f"a scope would escape IPAddressDeny= of {limited_slice}"


def test_a_filter_on_a_login_session_rules_out_a_scope():
    wait = ["sh", "-c", 'echo $XDG_SESSION_ID; read _; exec "$@"', "sh"]
    command = [*session("tester"), *wait, *script(TRY_SCOPE)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        unit = f"session-{job.stdout.readline().strip()}.scope"
        output("systemctl", "set-property", "--runtime", unit, "IPAddressDeny=any")
        assert job.communicate("\n")[0] == f"a scope would escape IPAddressDeny= of {unit}\n"


def test_a_unit_of_the_users_manager_gets_a_scope_in_its_slice_unless_it_is_limited():
    scope, _ = output(*user_scope("Slice=work.slice"), *script(TRY_SCOPE)).split()
    assert os.path.dirname(scope).endswith("/user@1000.service/work.slice")
    assert "escape memory.max" in output(*user_scope("MemoryMax=1G"), *script(TRY_SCOPE))


def test_root_in_a_tab_of_a_users_terminal_gets_a_scope_in_that_users_slice():
    """Some terminals make a cgroup for each tab, and `sudo` stays in it."""
    command = [*user_scope("Delegate=yes"), "sh", "-c", "cut -d: -f3 /proc/self/cgroup; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        tab = Path(f"/sys/fs/cgroup{job.stdout.readline().strip()}/tab(1).scope")
        tab.mkdir()
        enter = ["sh", "-ec", 'echo 0 >"$0"; exec "$@"', tab / "cgroup.procs"]
        scope, _ = output(*enter, *script(TRY_SCOPE)).split()
    assert os.path.dirname(scope) == "/user.slice/user-1000.slice"


@pytest.mark.parametrize(
    ("user", "backend"),
    [("root", "native"), ("tester", "native"), ("tester", "landlock"), ("tester", "bubblewrap")],
)
def test_a_delegated_service_gets_cgroups_below_its_own(user, backend):
    if backend == "landlock":  # which is newer than Debian 12's kernel
        require_backend(backend)
    # With a parent in the same cgroup, as under `uv run`.
    prefix = [*service(user, "Delegate=yes", "MemoryMax=1G"), "timeout", "100"]
    report = call(prefix, HOG, backend=backend, memory="64m")
    assert (report["cgroup"], report["status"]) == (True, "memory_limit")
    assert report["end"] == "/system.slice/caller.service/hutch-caller"
    assert stayed_below("/system.slice/caller.service", report)


def test_a_delegated_services_own_memory_limit_holds_above_the_sandboxes():
    report = call(service("tester", "Delegate=yes", "MemoryMax=250M"), HOG, memory="1g")
    assert (report["cgroup"], report["status"], report["stdout"]) == (True, "memory_limit", "")


def test_a_delegated_scope_of_the_users_manager_is_used():
    said = output(*user_scope("Delegate=yes", "MemoryMax=1G"), *script(TRY_CLAIM))
    assert said.startswith("claimed in /sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service")


def test_workers_that_start_together_all_get_cgroups():
    said = output(*service("tester", "Delegate=yes"), *script(WORKERS))
    assert said.splitlines() == ["claimed in /sys/fs/cgroup/system.slice/caller.service"] * 4


def test_a_delegated_service_that_cannot_reach_systemd_gets_cgroups():
    prefix = service("tester", "Delegate=yes", "InaccessiblePaths=/run/dbus")
    assert output(*prefix, *script(TRY_CLAIM)).startswith("claimed")


def test_a_service_that_cannot_reach_systemd_gets_no_scope():
    prefix = service("tester", "InaccessiblePaths=/run/dbus")
    assert output(*prefix, *script(TRY_SCOPE)).startswith("systemd cannot be asked")


def test_systemds_own_subgroup_is_left_as_it_is():
    if int(output("systemctl", "--version").split()[1]) < 254:
        pytest.skip("DelegateSubgroup= needs systemd 254")
    report = call(service("tester", "Delegate=yes", "DelegateSubgroup=main"))
    assert (report["cgroup"], report["end"]) == (True, "/system.slice/caller.service/main")
    assert stayed_below("/system.slice/caller.service", report)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("Delegate=no", "add Delegate=yes"),
        ("OOMPolicy=stop", "set OOMPolicy=continue"),
        ("KillMode=process", "set KillMode=mixed"),
    ],
)
def test_a_service_that_dividing_would_harm_is_left_whole(setting, advice):
    assert advice in output(*service("root", "Delegate=yes", setting), *script(TRY_CLAIM))


def test_a_service_does_not_lose_its_file_system_filter_in_a_leaf():
    if "-BPF_FRAMEWORK" in output("systemctl", "--version"):
        pytest.skip("this systemd was built without RestrictFileSystems=")
    prefix = service("root", "Delegate=yes", "RestrictFileSystems=~btrfs")
    assert "has RestrictFileSystems=" in output(*prefix, *script(TRY_CLAIM))


def test_a_delegated_service_runs_all_its_commands_and_restarts():
    log, command = Path("/run/steps.log"), " ".join(script(TRY_CLAIM))
    Path("/run/systemd/system/steps.service").write_text(
        "[Service]\nType=oneshot\nRemainAfterExit=yes\nUser=tester\nDelegate=yes\n"
        f"StandardOutput=append:{log}\nExecStartPre={command}\n"
        f"ExecStart={command}\nExecStart={command}\nExecStop=/bin/true\n"
    )
    for verb in ("start", "restart", "stop"):
        output("systemctl", verb, "steps.service")
    claimed = [line.startswith("claimed") for line in log.read_text().splitlines()]
    assert claimed == [False, False, True] * 2


@both_users
def test_code_stays_in_its_slurm_job(slurm, user):
    report = call(["runuser", "-u", user, "--", "srun", "--mem=600M"])
    assert "/job_" in report["start"]
    assert report["places"] == [report["start"]] == [report["end"]]
    assert "would escape" in report["why"]


def test_a_cgroup_with_no_visible_limit_is_not_left_unless_systemd_made_it():
    enter = "cd /sys/fs/cgroup/system.slice/caller.service; mkdir job; echo 0 >job/cgroup.procs; "
    prefix = [*service("root", "Delegate=yes"), "sh", "-ec"]
    assert "job, which systemd does not manage" in output(
        *prefix, enter + " ".join(script(TRY_SCOPE))
    )
    assert "job was not delegated" in output(*prefix, enter + " ".join(script(TRY_CLAIM)))


def test_doctor_says_why_the_watchdog_is_used():
    doctor = [sys.executable, "-m", "hutch", "doctor", "--backend", "native"]
    said = " ".join(output(*service("tester", "TasksMax=1000"), *doctor).split())
    assert (
        "A watchdog holds memory and processes here, because a scope would escape pids.max of "
        "caller.service, and caller.service is not delegated; add Delegate=yes to it"
    ) in said
