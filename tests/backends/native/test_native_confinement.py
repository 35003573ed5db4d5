"""What stands between the code and the host, under the default policy and under `Security`."""

import contextlib
import errno
import json
import os
import socket
from pathlib import Path

import pytest
from native_callers import descendants, need, need_root, output, put, sh

import hutch

pytest_plugins = ["native_callers"]
pytestmark = pytest.mark.usefixtures("native")

STATUS = """
import json
rows = (line.partition(":") for line in open("/proc/self/status"))
print(json.dumps({name: value.strip() for name, _, value in rows}))
"""
ATTEMPT = """
import ctypes, errno, os, resource, signal, socket
libc = ctypes.CDLL(None, use_errno=True)
def call(name, *args):
    if getattr(libc, name)(*args) < 0:
        raise OSError(ctypes.get_errno(), name)
try:
    {}
    print("done")
except OSError as error:
    print(errno.errorcode[error.errno])
"""
NONE = "0" * 16
UNCONFINED = {"seccomp_profile": "unconfined"}
NEW_USER_NAMESPACE = "call('unshare', 0x10000000)"


def attempt(statement, run=output, **options):
    return run(ATTEMPT.format(statement), **options).strip()


def mounts(caller, **options):
    """Each mount point's flags and optional fields."""
    rows = [line.split() for line in caller.sh("cat /proc/self/mountinfo", **options).splitlines()]
    return [(row[4], row[5].split(","), row[6 : row.index("-")]) for row in rows]


def test_every_namespace_is_new(caller):
    kinds = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]
    for options in ({}, {"isolation": "container"}):  # in a slot, and not
        inside = caller.sh(f"cd /proc/self/ns; readlink {' '.join(kinds)}", **options).split()
        assert len(inside) == len(kinds)
        assert not {os.readlink(f"/proc/self/ns/{kind}") for kind in kinds} & set(inside)


def test_sandboxes_share_no_namespace():
    script = "cd /proc/self/ns; readlink user mnt pid net ipc uts cgroup"
    with hutch.Sandbox() as one, hutch.Sandbox() as other:
        first, second = (set(box.exec(script).check().stdout.split()) for box in (one, other))
    assert not first & second


def test_groups_cannot_be_dropped(caller):
    assert caller.sh("cat /proc/self/setgroups") == "deny\n"


def test_only_the_sandboxs_processes_are_in_sight(caller):
    code = "import os; print(sum(map(str.isdigit, os.listdir('/proc'))))"
    assert caller.output(code) == "2\n"


def test_loopback_is_up_and_alone(caller):
    code = """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname())
        print([name for _, name in socket.if_nameindex() if name.startswith(("lo", "e", "w"))])
    """
    assert caller.output(code) == "['lo']\n"


@pytest.mark.parametrize(("network", "expected"), [(False, "ECONNREFUSED"), ("host", "done")])
def test_a_host_listener_is_reached_only_on_the_hosts_network(caller, network, expected):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind("")  # an abstract name
        local.listen()
        for statement in (
            f"socket.create_connection(('127.0.0.1', {server.getsockname()[1]}), 20).close()",
            f"socket.socket(socket.AF_UNIX).connect({local.getsockname()!r})",
        ):
            assert attempt(statement, caller.output, network=network) == expected


@pytest.mark.parametrize("with_host_folder", [False, True])
def test_mounts_are_private_and_restricted(caller, with_host_folder):
    table = mounts(caller, write={"/out": caller.folder} if with_host_folder else {})
    assert [place for place, _, _ in table].count("/") == 1  # the old root is gone
    writable = {"/workspace", "/tmp", "/home/sandbox", "/dev/shm", "/dev/pts", "/proc", "/out"}
    for place, flags, propagation in table:
        assert not propagation, place
        assert "nosuid" in flags, place
        assert "nodev" in flags or place.startswith("/dev/"), place
        assert "ro" in flags or place in writable, place


def test_the_callers_folders_are_out_of_sight(caller):
    put(caller.folder, {"notes": ""}).chmod(0o755)  # or its mode alone would keep the code out
    paths = [caller.folder / "notes", Path(__file__), "/etc/shadow", "/var/run", "/sys/kernel"]
    assert caller.sh(f"for p in {' '.join(map(str, paths))}; do ls -d $p; done; true") == ""


def test_the_home_folder_is_out_of_sight(own_caller):
    own_caller.env["HOME"] = str(put(own_caller.folder, {".ssh/id": ""}))
    own_caller.folder.chmod(0o755)
    own_caller.sh(f"test ! -e {own_caller.folder}/.ssh")


def test_etc_names_none_of_the_hosts_users():
    assert sh("cut -d: -f1 /etc/passwd; hostname").split() == ["root", "nobody", *["sandbox"] * 2]


def test_sensitive_parts_of_proc_are_masked(caller):
    script = """
        cd /proc
        cat cmdline kallsyms keys key-users timer_list interrupts 2>/dev/null
        find bus irq fs driver -mindepth 1 2>/dev/null; true
    """
    assert caller.sh(script) == ""
    assert "ro" in {place: flags for place, flags, _ in mounts(caller)}["/proc/sys"]


def test_dev_is_minimal(caller):
    expected = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero"
    assert caller.sh("ls /dev").split() == expected.split()


def test_the_hosts_terminals_are_out_of_sight():
    ends = os.openpty()
    try:
        assert sh("ls /dev/pts") == "ptmx\n"
    finally:
        for fd in ends:
            os.close(fd)


def test_one_sandbox_cannot_use_up_the_hosts_terminals():
    assert attempt("[os.openpty() for _ in range(65)]") == "ENOSPC"


@pytest.mark.parametrize("disk", ["8m", "1g"])
def test_shared_memory_is_capped(disk):
    code = "import os; s = os.statvfs('/dev/shm'); print(s.f_blocks * s.f_frsize <= 2**27)"
    assert output(code, disk=disk) == "True\n"


def test_the_code_is_not_root_and_has_no_privilege(caller):
    status = json.loads(caller.output(STATUS))
    assert status["Uid"].split() == status["Gid"].split() == ["1000"] * 4
    assert {status[f"Cap{kind}"] for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {NONE}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert status["NSsid"] == status["Pid"]


@pytest.mark.parametrize("user", [None, "root"])
def test_the_code_of_a_root_caller_is_nobody_on_the_host(own_caller, user):
    need_root()
    program = f"""
        with hutch.Sandbox(security={{"user": {user!r}}}) as box:
            print(box.exec("true").status, flush=True)
            input()
    """
    with own_caller.start(program, extra_groups=[0, 4]) as process:
        assert process.stdout.readline() == "ok\n"
        statuses = []
        for pid in descendants(process.pid)[1:]:  # the first is the broker
            with contextlib.suppress(OSError):  # the sandbox that hutch tried out is ending
                statuses.append(Path(f"/proc/{pid}/status").read_text())
        del statuses[2:]
        process.communicate("\n")
    assert len(statuses) == 2
    for status in statuses:
        fields = {name: rest for name, *rest in map(str.split, status.splitlines())}
        assert fields["Uid:"] == fields["Gid:"] == ["65534"] * 4
        assert fields["Groups:"] == []


def test_the_filter_is_in_force(caller):
    assert attempt(NEW_USER_NAMESPACE, caller.output) == "EPERM"
    assert attempt("socket.socket(socket.AF_PACKET)", caller.output) == "EAFNOSUPPORT"


def test_user_namespaces_are_refused_without_the_filter_too(caller):
    assert attempt(NEW_USER_NAMESPACE, caller.output, security=UNCONFINED) == "ENOSPC"


def test_the_core_limit_stays_at_the_one_that_starts_no_handler(caller):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print(resource.getrlimit(resource.RLIMIT_CORE))
    """
    assert caller.output(code) == "(1, 1)\n"


def test_a_crash_dumps_no_core(caller):
    code = """
        import os
        if os.fork() == 0:
            os.abort()
        print(os.WCOREDUMP(os.wait()[1]), os.listdir())
    """
    assert caller.output(code) == "False ['main.py']\n"


def test_the_interpreter_of_a_warm_fork_is_read_only(caller):
    code = "import os; print(bool(os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY))"
    assert caller.output(code) == "True\n"


@pytest.mark.parametrize("warm", [True, False])
def test_no_descriptor_variable_or_signal_setting_is_inherited(caller, warm):
    caller.env["CALLERS_TOKEN"] = "t0ken"
    program = f"""
        import signal
        os.dup2(os.open(".", os.O_RDONLY), 77)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGRTMIN + 3):
            signal.signal(number, signal.SIG_IGN)
        print(hutch.run(sys.stdin.read(), warm={warm}).check().stdout)
    """
    code = """if True:
        import os, signal
        print(sorted(os.listdir("/proc/self/fd")))
        print("t0ken" in str(os.environ) + open("/proc/self/environ").read())
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print([int(n) for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN])
    """
    expected = ["['0', '1', '2', '3']", "False", "set()", "[13, 25]", ""]  # as Python starts
    assert caller.do(program, code).splitlines() == expected


def test_the_helpers_keep_neither_the_callers_session_nor_its_descriptors(own_caller):
    program = """
        os.dup2(os.open(".", os.O_RDONLY), 77)
        hutch.run("")
        print(flush=True)
        input()
    """
    with own_caller.start(program) as process:
        process.stdout.readline()
        broker = descendants(process.pid)[0]
        assert os.getsid(broker) != os.getsid(process.pid)
        assert own_caller.folder not in {
            fd.resolve() for fd in Path(f"/proc/{broker}/fd").iterdir()
        }
        process.communicate("\n")


# It looks for the halves side by side, so that it does not hold the whole itself.
SEARCH_MEMORY = """
import re, sys
pattern, found = re.compile(sys.argv[1].encode() + b"[-]" + sys.argv[2].encode()), False
with open("/proc/self/mem", "rb", 0) as memory:
    for line in open("/proc/self/maps").readlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if line.split()[1].startswith("rw"):
            memory.seek(start)
            found |= bool(pattern.search(memory.read(end - start)))
print(found)
"""


def test_nothing_of_the_caller_or_of_earlier_sandboxes_is_in_memory(folder):
    halves = [os.urandom(8).hex(), os.urandom(8).hex()]
    secret = "-".join(halves)
    assert output(SEARCH_MEMORY, args=halves, env={"KEY": secret}) == "True\n"
    (folder / secret).mkdir()
    for options in ({}, {"read": [folder / secret]}):
        given = {
            "env": {"KEY": secret},
            "stdin": secret,
            "args": [secret],
            "files": {secret: secret},
        }
        output(f"print({secret!r})", **given, **options)
    for _ in range(4):  # past the spares, which were forked earlier
        assert output(SEARCH_MEMORY, args=halves) == "False\n"


def test_the_callers_environment_is_not_in_memory(own_caller):
    halves = [os.urandom(8).hex(), os.urandom(8).hex()]
    own_caller.env["CALLERS_TOKEN"] = "-".join(halves)
    assert own_caller.output(SEARCH_MEMORY, args=halves) == "False\n"


def test_the_next_sandbox_finds_no_file_of_the_last():
    places = "/tmp/left ~/left /dev/shm/left /workspace/left"
    sh(f"touch {places}; ipcmk -Q")
    for _ in range(4):
        assert sh(f"ls {places} 2>/dev/null; tail -n +2 /proc/sysvipc/msg") == ""


@pytest.mark.parametrize(
    "statement",
    [
        "open('/proc/1/mem', 'rb')",
        "open('/proc/1/environ', 'rb').read()",
        "os.readlink('/proc/1/fd/0')",
        "open('/proc/1/oom_score_adj', 'w')",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, 1, 19)",
    ],
)
@pytest.mark.parametrize("security", [None, UNCONFINED], ids=["default", "unconfined"])
def test_the_guest_is_out_of_reach(statement, security):
    assert attempt(statement, security=security) in ("EACCES", "EPERM", "EROFS")


def test_signals_do_not_harm_the_guest():
    with hutch.Sandbox() as box:
        box.exec("kill -0 1").check()
        said = "its guest died"
        with contextlib.suppress(hutch.BackendError):
            box.exec("for n in $(seq 1 64); do kill -$n 1; done")
            said = box.exec("echo alive").stdout
        assert said == "alive\n"


def test_the_code_is_the_first_to_go_when_memory_runs_out(caller):
    own, guests = map(int, caller.sh("cat /proc/{self,1}/oom_score_adj").split())
    assert own == 1000 > guests


def test_the_cgroup_shows_nothing_of_the_hosts():
    assert "hutch-" not in sh("cat /proc/1/cgroup")


def test_address_space_is_not_limited(caller):
    assert caller.sh("ulimit -v") == "unlimited\n"


def test_inodes_are_counted(caller):
    statement = "[open(str(n), 'w').close() for n in range(5000)]"
    assert attempt(statement, caller.output, disk="1m") == "ENOSPC"


def test_a_full_disk_is_not_a_memory_kill(caller):
    result = caller.run("head -c 100M /dev/zero > big", "bash", disk="8m")
    assert result.status == "disk_limit"
    assert "No space left" in result.stderr


@pytest.mark.parametrize(
    ("code", "limit", "status"),
    [
        ("import time; b = b'x' * 2**28; time.sleep(20)", {"memory": "32m"}, "memory_limit"),
        ("import time\nwhile time.process_time() < 5: pass", {"cpu_time": 0.3}, "cpu_limit"),
        (
            "import subprocess; [subprocess.Popen(['sleep', '20']) for _ in range(50)]",
            {"processes": 8},
            "process_limit",
        ),
    ],
    ids=["memory", "cpu_time", "processes"],
)
def test_limits_hold_with_or_without_a_cgroup(caller, code, limit, status):
    result = caller.run(f"{code}\nprint('nothing stopped it')", **limit)
    assert (result.status, result.stdout) == (status, "")


@pytest.mark.parametrize("check", ["a_timeout_ends_detached", "memory_counts_all_processes"])
def test_the_whole_tree_is_followed_without_a_cgroup(ordinary_user, check):
    done = ordinary_user.run("-m", "hutch.testing", "--backend", "native", "-k", check)
    assert done.stdout.startswith(f"passed  {check}"), done.stdout + done.stderr


def test_without_a_cgroup_each_sandbox_still_has_its_own_count_of_processes(ordinary_caller):
    program = """
        with hutch.Sandbox(processes=10) as one, hutch.Sandbox(processes=10) as other:
            start = "import subprocess; [subprocess.Popen(['sleep', '20']) for _ in range(8)]"
            print(one.run(start).status, other.run(start).status)
    """
    assert ordinary_caller.do(program) == "ok ok\n"


@pytest.mark.parametrize(("disk", "expected"), [("8m", "done"), ("1g", "ENOTSUP")])
def test_a_watched_disk_cannot_be_taken_in_one_call(disk, expected):
    file = "os.open('file', os.O_CREAT | os.O_RDWR)"
    assert attempt(f"call('fallocate', {file}, 0, 0, 4096)", disk=disk) == expected
    assert attempt(f"os.posix_fallocate({file}, 0, 4096)", disk=disk) == "done"


def test_thread_pools_are_sized_to_cpus():
    assert sh("echo $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS") == "1 1\n"


def test_the_root_is_read_only_unless_asked(caller):
    assert attempt("open('/etc/new', 'w')", caller.output) == "EROFS"
    loose = {"security": {"read_only_root": False}}
    caller.sh("mkdir /new; echo > /etc/new", **loose)
    caller.sh("test ! -e /new -a ! -e /etc/new", **loose)
    assert attempt("open('/usr/bin/hutch-test', 'x')", caller.output, **loose) == "EROFS"


def test_a_writable_root_counts_toward_disk():
    security = hutch.Security(read_only_root=False)
    assert (
        attempt("open('/big', 'wb').write(bytes(2**24))", disk="4m", security=security) == "ENOSPC"
    )


@pytest.mark.parametrize(
    ("user", "expected"),
    [("root", "0 0 root"), ("nobody", "65534 65534 nobody"), ("1234:99", "1234 99 sandbox")],
)
def test_the_user_is_the_one_asked_for(caller, user, expected):
    script = "touch ~/a /tmp/a a; echo $(id -u) $(id -g) $(id -un) $(grep CapEff /proc/self/status)"
    assert caller.sh(script, security={"user": user}) == f"{expected} CapEff: {NONE}\n"


def test_a_user_name_needs_an_image():
    with pytest.raises(hutch.PolicyError, match="needs an image"):
        output("", security=hutch.Security(user="alice"))


@pytest.mark.parametrize("warm", [True, False])
def test_a_kept_capability_works_and_is_the_only_one(caller, warm):
    bind = "socket.socket().bind(('127.0.0.1', 80))"
    options = {"security": {"capabilities": ["NET_BIND_SERVICE"]}, "warm": warm}
    assert attempt(bind, caller.output, **options) == "done"
    assert int(json.loads(caller.output(STATUS, **options))["CapEff"], 16) == 1 << 10
    assert attempt(bind, caller.output, warm=warm) == "EACCES"


def test_no_capability_makes_a_read_only_folder_writable(caller):
    security = {"user": "root", "capabilities": ["SYS_ADMIN", "DAC_OVERRIDE"], **UNCONFINED}
    put(caller.folder, {".env": "secret"})
    need("unshare")
    script = """
        undo='mount -o remount,bind,rw /data; umount /data/.env; touch /data/new; cat /data/.env'
        sh -c "$undo"; unshare -m sh -c "$undo"; true
    """
    options = {"read": {"/data": caller.folder}, "hide": [".env"], "security": security}
    assert caller.sh(script, **options) == ""
    assert os.listdir(caller.folder) == [".env"]


def test_no_new_privileges_can_be_turned_off(caller):
    status = json.loads(caller.output(STATUS, security={"no_new_privileges": False}))
    assert (status["NoNewPrivs"], status["Seccomp"], status["CapBnd"]) == ("0", "2", NONE)


def test_a_seccomp_profile_replaces_the_filter(caller):
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EDOM}
    profile = caller.folder / "profile.json"
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
    security = {"seccomp_profile": profile}
    assert attempt("os.mkdir('a')", caller.output, security=security) == "EDOM"
    assert attempt(NEW_USER_NAMESPACE, caller.output, security=security) == "ENOSPC"


def test_a_profile_without_no_new_privileges_is_refused(folder):
    put(folder, {"profile.json": '{"defaultAction": "SCMP_ACT_ALLOW"}'})
    security = hutch.Security(no_new_privileges=False, seccomp_profile=folder / "profile.json")
    with pytest.raises(hutch.PolicyError, match="no_new_privileges"):
        output("", security=security)
