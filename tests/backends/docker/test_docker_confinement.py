"""What the container is given, as the engine tells it and as the code finds it."""

import json
import os
import subprocess
import threading

import pytest
from support_docker import BUSYBOX, DEBIAN, RUN, backend, docker, inspect, opened

import hutch
from hutch._client.connection import GuestConnection

pytestmark = pytest.mark.usefixtures("engine")

MIB = 2**20


def status(box, *names):
    rows = (line.split(":", 1) for line in box.exec("cat /proc/self/status").stdout.splitlines())
    found = {name: value.split() for name, value in rows}
    return [found[name][0] for name in names]


def test_the_defaults_as_the_engine_tells_them():
    secret = os.urandom(8).hex()
    with opened(env={"TOKEN": secret}, memory="100m", cpus=0.5, disk="8m") as (box, container):
        assert box.exec("echo $TOKEN").stdout == f"{secret}\n"
        found = inspect(container)
    host = found["HostConfig"]
    assert secret not in json.dumps(found)
    assert (host["NetworkMode"], host["ReadonlyRootfs"]) == ("none", True)
    assert (host["CapDrop"], host["CapAdd"] or []) == (["ALL"], [])
    assert host["SecurityOpt"] == ["no-new-privileges"]
    assert host["LogConfig"]["Type"] == "none"
    assert f"size={8 * MIB}," in host["Tmpfs"]["/tmp"]
    assert 100 * MIB < host["Memory"] == host["MemorySwap"] < 140 * MIB
    assert (host["NanoCpus"], 100 < host["PidsLimit"] < 200) == (500_000_000, True)
    assert found["Config"]["User"] == "65534:65534"
    assert found["Config"]["Labels"].items() >= {("hutch", "1"), ("test-run", RUN)}


def test_the_defaults_as_the_code_finds_them():
    with opened(disk="8m") as (box, _):
        assert status(box, "Uid", "CapBnd", "NoNewPrivs") == ["65534", "0" * 16, "1"]
        assert box.exec("ls /sys/class/net").stdout == "lo\n"
        assert "Read-only" in box.exec("touch /var/x").stderr
        assert "No space left" in box.exec("head -c 9M /dev/zero > /tmp/x").stderr


@pytest.mark.parametrize("user", [None, "root"])
def test_the_guest_is_out_of_the_codes_reach(user):
    code = """
import os, resource
def attempt(name, action):
    try:
        action()
        print(name)
    except OSError:
        pass
attempt("memory", lambda: open("/proc/1/mem", "rb"))
attempt("channel", lambda: open("/proc/1/fd/4", "wb"))
attempt("runtime", lambda: open("/.hutch/complete", "w"))
for thread in map(int, os.listdir("/proc/1/task")):
    attempt("limits", lambda: resource.prlimit(thread, resource.RLIMIT_NOFILE, (8, 8)))
    os.kill(thread, 9)
"""
    with opened(security=hutch.Security(user=user)) as (box, _):
        assert box.run(code).check().stdout == ""
        assert box.exec("echo on").stdout == "on\n"


def test_security_overrides_each_default():
    security = hutch.Security(
        read_only_root=False,
        user="root",
        capabilities=["CHOWN"],
        no_new_privileges=False,
        seccomp_profile="unconfined",
    )
    with opened(security=security) as (box, container):
        assert status(box, "Uid", "CapEff", "NoNewPrivs", "Seccomp") == ["0", f"{1:016x}", "0", "0"]
        result = box.exec("touch /etc/new && chown 5 /etc/new")
        assert result.ok and "disk" not in result.enforced
        host = inspect(container)["HostConfig"]
    assert (host["ReadonlyRootfs"], host["SecurityOpt"]) == (False, ["seccomp=unconfined"])


def test_a_user_who_is_not_root_holds_just_the_capabilities_given():
    with opened(security=hutch.Security(user="daemon", capabilities=["CHOWN"])) as (box, _):
        assert status(box, "Uid", "CapEff", "CapBnd") == ["1", f"{1:016x}", f"{1:016x}"]


def test_a_seccomp_profile_holds(tmp_path):
    rule = {"names": ["symlink", "symlinkat"], "action": "SCMP_ACT_ERRNO"}
    profile = tmp_path / "profile.json"
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
    with opened(security=hutch.Security(seccomp_profile=profile)) as (box, _):
        assert "not permitted" in box.exec("ln -s a b").stderr


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"security": {"user": "stranger"}}, "has no user 'stranger'"),
        ({"security": {"read_only_root": False}, "disk": "8m"}, "root is not counted"),
        ({"security": {"seccomp_profile": "/dev/null"}}, "not JSON"),
        ({"preload": ["json"]}, "leave preload= out"),
        ({"python": "python3"}, "its own interpreter"),
        ({"workdir": "/usr"}, "system's folders"),
        ({"workdir": "/.hutch/x"}, "system's folders"),
    ],
)
def test_what_it_cannot_do_is_refused(options, reason):
    with pytest.raises(hutch.PolicyError, match=reason):
        hutch.run("", backend=backend(), **options)


def test_containers_on_a_named_network_reach_each_other():
    network = docker("network", "create", "--internal", f"hutch-test-{RUN}")
    try:
        joined = {"network": network, "image": BUSYBOX}
        with opened(joined) as (server, container), opened(joined) as (client, _):
            server.spawn("echo hello | nc -l -p 8000")
            address = f"{inspect(container)['Name'][1:]} 8000"
            result = client.exec(f"until nc {address} </dev/null 2>&-; do sleep 0.1; done")
        assert result.stdout == "hello\n" and "network" not in result.enforced
        with pytest.raises(hutch.PolicyError, match="give one of the two"):
            hutch.run("", backend=backend(network=network), network=False)
    finally:
        docker("network", "rm", network)


FORK = """
import os, time
time.sleep(2)  # the pid slots of the next command's processes are free until those are forked
count = 0
try:
    while count < 200:
        os.fork() or (time.sleep(60), os._exit(0))
        count += 1
except OSError:
    print(count, flush=True)
"""


def test_processes_is_exact_however_many_commands_and_sandboxes_there_are():
    with opened(processes=30) as (neighbour, _), opened(processes=12) as (box, _):
        assert neighbour.run(FORK).stdout == "29\n"
        for _ in range(8):
            box.spawn(["sleep", "60"])
        assert box.run(FORK).stdout == "3\n"
        assert box.exec(["true"]).ok


def test_one_process_is_enough():
    assert hutch.run(FORK, backend=backend(), processes=1).stdout == "0\n"


def test_code_that_takes_every_process_causes_no_exception():
    greedy = """
import os, time
for _ in range(400):
    while True:
        try:
            os.fork() or (time.sleep(60), os._exit(0))
            break
        except OSError:
            pass
"""
    with opened(processes=10) as (box, _):
        hog = box.spawn(["python", "-c", greedy])
        statuses = {box.exec(["true"]).status for _ in range(20)}
        assert statuses <= {"ok", "process_limit"}
        hog.kill()
        hog.wait()
        assert box.exec(["true"]).ok


def test_a_command_that_gets_no_process_says_so(monkeypatch):
    # No spare threads and no process standing by: a refusal of theirs would give the status too.
    monkeypatch.setattr(GuestConnection, "_ensure_standby", lambda self, warm_up: None)
    with opened(processes="unlimited") as (box, container):
        docker("update", "--pids-limit", "1", container)
        result = box.exec(["true"])
    assert (result.status, result.exit_code) == ("process_limit", 126)


BUSY = """
import select
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    bytearray(b"x") * 2**20
raise SystemExit(1)
"""
HOG = "python -c 'b\"x\" * 2**28'"


@pytest.mark.parametrize("hog", [HOG, f"{HOG}; exit 1", f"{HOG} | cat; exit 1"])
def test_the_kernels_oom_kill_is_not_blamed_on_a_busy_bystander(hog):
    with opened(memory="512m", cpus=2) as (box, container):
        # Below `memory`, so that the kernel acts and the watchdog does not.
        docker("update", "--memory", "64m", "--memory-swap", "64m", container)
        started = threading.Event()
        bystander = box.spawn(["python", "-c", BUSY], on_stdout=lambda _: started.set())
        assert started.wait(60)
        assert [box.exec(hog).status for _ in range(3)] == ["memory_limit"] * 3
        bystander.close_stdin()
        result = bystander.wait()
    assert (result.status, result.limits_hit) == ("error", set())


def test_a_bystander_whose_children_end_does_not_take_the_blame_off_an_oom_kills_victim():
    with opened(memory="512m", cpus=2) as (box, container):
        docker("update", "--memory", "40m", "--memory-swap", "40m", container)
        box.spawn("while :; do /bin/true; done")
        hog = ["dd", "if=/dev/zero", "of=/dev/null", "bs=256M", "count=1"]
        assert {box.exec(hog).status for _ in range(30)} == {"memory_limit"}


def test_a_compilers_allowance_is_not_the_programs():
    source = '#include <regex>\nint main() { return !std::regex_match("a", std::regex("a")); }'
    with opened(memory="32m", cpus=2) as (box, container):
        before = inspect(container)["HostConfig"]
        assert box.run(source, "cpp").status == "ok"
        after = inspect(container)["HostConfig"]
    assert (after["Memory"], after["PidsLimit"]) == (before["Memory"], before["PidsLimit"])


def test_a_project_keeps_its_repository_and_secrets_from_the_code(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    for name in ("conf/key", "private/a", ".env"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("secret")
    with opened(project=tmp_path, hide=["conf/key", "private", ".env"]) as (box, _):
        assert "secret" not in box.exec("cat conf/key private/a .env").stdout
        for attack in ("touch .git/hooks/pre-commit", "mv .git old", "mv conf c2", "rm .env"):
            assert not box.exec(attack).ok, attack
        result = box.exec("echo hi > new; git status --short new")
    assert result.stdout == "?? new\n"
    assert ("security" in result.enforced) == (os.geteuid() != 0)
    assert (tmp_path / "new").stat().st_uid == os.geteuid()


def test_a_guarded_link_is_refused(tmp_path):
    (tmp_path / "real").write_text("secret")
    (tmp_path / ".env").symlink_to("real")
    with pytest.raises(hutch.PolicyError, match="remove the link"):
        hutch.run("", backend=backend(image=DEBIAN), project=tmp_path, hide=[".env"])


def test_the_kernel_is_gvisors(gvisor):
    with opened({"runtime": "runsc", "image": BUSYBOX}) as (box, container):
        assert inspect(container)["HostConfig"]["Runtime"] == "runsc"
        result = box.exec("dmesg; kill -9 1")
        assert result.backend == "gvisor" and "Starting gVisor" in result.stdout
        assert box.exec(["uname", "-r"]).stdout.strip() != os.uname().release


def test_one_call_cannot_take_a_volumes_disk():
    code = """
import ctypes, errno, os
call = ctypes.CDLL(None, use_errno=True).fallocate
failed = call(os.open("file", os.O_CREAT | os.O_WRONLY), 0, ctypes.c_long(0), ctypes.c_long(4096))
print(failed and ctypes.get_errno() == errno.EOPNOTSUPP)
"""
    assert hutch.run(code, backend=backend(), disk="300m").stdout == "True\n"
