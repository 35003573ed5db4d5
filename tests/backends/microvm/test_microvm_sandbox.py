"""What is particular to a VM. Most of these share one, since each boot takes seconds."""

import os
import signal
import stat
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import hutch
from hutch._backends.microvm import machine, startup
from hutch._backends.microvm.vm import KvmJail
from hutch._model.operations import Spec
from hutch._os import processes
from hutch._wire.vm_layout import EXPORT
from hutch.testing._expect import eventually

# Quotes and the like reach the VM's shell script, and commas would split QEMU's options.
AWKWARD = 'it\'s, $(x) "é"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown") / AWKWARD
    (folder / ".git").mkdir(parents=True)
    (folder / ".env").write_text("secret")
    return folder


@pytest.fixture(scope="module")
def box(vm, folder):
    limits = {"memory": "64m", "processes": 10, "disk": "8m", "timeout": 300}
    shown = {"write": [folder], "hide": [".env"], "env": {"TZ": AWKWARD}}
    with hutch.Sandbox(backend=vm, **limits, **shown) as box:
        yield box


def emulators():
    """The QEMUs that this process has started."""
    return {
        pid
        for pid in processes.pids()
        if b"qemu-system" in processes.read(f"/proc/{pid}/cmdline").partition(b"\0")[0]
    }


def test_temporary_folders_are_open_and_sticky(box):
    assert box.exec("stat -L -c %a /tmp /var/tmp /dev/shm").stdout == "1777\n" * 3


def test_the_code_runs_on_another_kernel_with_the_callers_python(box):
    code = "import os, sys; print(open('/proc/sys/kernel/random/boot_id').read() + sys.prefix)"
    result = box.run(code).check()
    boot, prefix = result.stdout.splitlines()
    assert boot not in Path("/proc/sys/kernel/random/boot_id").read_text()
    assert (prefix, result.backend) == (sys.prefix, "microvm")
    assert {"filesystem", "network", "memory", "cpus", "processes", "disk"} <= result.enforced


def test_there_is_only_loopback_and_a_port_on_it_can_be_exposed(box):
    assert box.exec("tail -n +3 /proc/net/dev | cut -d: -f1").stdout.split() == ["lo"]
    code = """
import _socket
listener = _socket.socket()
listener.bind(("127.0.0.1", 8000))
listener.listen()
while True:
    client = _socket.socket(fileno=listener._accept()[0])
    if client.recv(4096):
        client.send(b"HTTP/1.0 200 OK\\r\\n\\r\\ninside")
    client.close()
"""
    server = box.spawn(["python", "-c", code])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(box.expose(8000), timeout=60).read() == b"inside"
    server.kill()
    server.wait()


def test_a_host_folder_is_live_and_keeps_its_guards(box, folder):
    for text in ("first", "second, longer"):
        (folder / "note").write_text(text)
        assert box.exec(["cat", "note"], cwd=folder).stdout == text
    result = box.exec('cat .env; touch .git/hook; echo "$TZ" > made', cwd=folder)
    assert (result.stdout, "Read-only" in result.stderr) == ("", True)
    assert (folder / "made").read_text() == f"{AWKWARD}\n"
    assert (folder / "made").stat().st_uid == os.geteuid()


HOGS = {
    "memory_limit": ("python -S -c \"b'x' * 200 * 2**20\"", {}),
    "cpu_limit": ("while :; do :; done", {"cpu_time": 0.3}),
    "timeout": ("setsid sleep 99 & sleep 99", {"timeout": 1}),
    # dash gives up at the first refusal, and bash would try again.
    "process_limit": (["sh", "-c", "trap 'kill 0' EXIT; " + "sleep 99 & " * 20], {}),
}


@pytest.mark.parametrize("status", HOGS)
def test_a_limit_ends_the_command_and_leaves_nothing(box, status):
    command, options = HOGS[status]
    assert box.exec(command, **options).status == status
    eventually(lambda: box.usage().processes == 0, "processes are left")


def test_the_disk_is_exact(box):
    assert box.exec("head -c 20M /dev/zero > /tmp/big").status == "disk_limit"
    assert 7 * 2**20 < int(box.exec("stat -c %s /tmp/big; rm /tmp/big").stdout) <= 8 * 2**20


def test_the_code_cannot_reach_the_channel_or_the_cgroups(box):
    result = box.exec("id -u; ls -A /dev /sys; ls /proc/1/fd; grep cgroup /proc/mounts")
    assert set(result.stdout.split()) == {
        *("1000", "/dev:", "/sys:", "fs", "null", "zero", "full", "random", "urandom", "tty"),
        *("fd", "stdin", "stdout", "stderr", "ptmx", "pts", "shm"),
    }


def test_qemu_is_confined_and_exports_nothing_of_the_hosts_kernel(box, folder):
    (qemu,) = emulators()
    status = dict(
        line.split(":\t", 1)
        for line in Path(f"/proc/{qemu}/status").read_text().splitlines()
        if ":\t" in line
    )
    assert "0" not in status["Uid"].split()
    assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)
    for kind in ("user", "mnt", "net", "pid", "ipc"):
        assert os.readlink(f"/proc/{qemu}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    root = Path(f"/proc/{qemu}/root")
    assert not (root / "dev/kvm").exists()
    assert not (root / __file__.lstrip("/")).exists()
    exported = root / EXPORT.lstrip("/")
    assert (exported / folder.relative_to("/") / ".env").read_text() == ""
    assert not os.listdir(exported / "proc")
    assert not any(
        path.is_char_device() for path in (exported / "dev").rglob("*") if not path.is_symlink()
    )


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGABRT, marks=pytest.mark.slow)]
)
def test_a_killed_vm_is_an_error_and_a_crashed_one_a_result(vm, number):
    others = emulators()
    with hutch.Sandbox(backend=vm) as box:
        sleeper = box.spawn(["sleep", "600"])
        (qemu,) = emulators() - others
        os.kill(qemu, number)
        if number == signal.SIGABRT:
            assert sleeper.wait().status == "sandbox_lost"
        else:
            with pytest.raises(hutch.BackendError, match="from outside"):
                sleeper.wait()


@pytest.mark.slow
def test_a_vm_that_does_not_respond_still_ends_with_its_sandbox(vm):
    others = emulators()
    with hutch.Sandbox(backend=vm):
        (qemu,) = emulators() - others
        os.kill(qemu, signal.SIGSTOP)
    assert emulators() == others


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a device")
def test_the_jail_can_be_given_a_device_that_only_root_may_open(vm, tmp_path, monkeypatch):
    """A node for /dev/zero stands in for KVM's, and the machine is emulated all the same."""
    device = tmp_path / "device"
    os.mknod(device, stat.S_IFCHR | 0o600, os.stat("/dev/zero").st_rdev)
    emulated = machine.QemuMachine.of(Spec(hutch.Policy()), kvm=False)
    monkeypatch.setattr("hutch._backends.microvm.vm.KVM_DEVICE", str(device))
    monkeypatch.setattr(startup, "EmulatingJail", KvmJail)
    monkeypatch.setattr(machine.QemuMachine, "of", lambda *_, **__: emulated)
    others = emulators()
    with hutch.Sandbox(backend=vm):
        (qemu,) = emulators() - others
        with open(f"/proc/{qemu}/root{device}", "r+b", buffering=0) as inside:
            assert inside.read(1) == b"\0"
            assert os.fstat(inside.fileno()).st_uid == os.stat(f"/proc/{qemu}").st_uid != 0


@pytest.mark.slow
def test_a_persistent_workspace_passes_between_a_vm_and_native(vm):
    with hutch.Sandbox(backend=vm, workspace="both") as box:
        box.exec("echo vm > note").check()
    with hutch.Sandbox(backend="native", workspace="both") as box:
        assert box.exec("cat note").stdout == "vm\n"


@pytest.mark.slow
def test_preloaded_modules_load_in_the_vm(vm):
    code = "import sys; print('decimal' in sys.modules)"
    assert hutch.run(code, backend=vm, preload=["decimal"]).stdout == "True\n"
    with pytest.raises(hutch.PolicyError, match=r"preload failed.*no_such_module"):
        hutch.run(code, backend=vm, preload=["no_such_module"])


@pytest.mark.slow
def test_an_ordinary_user_needs_no_cgroup(vm, ordinary_user):
    image = ordinary_user.home / "image"
    subprocess.run(["cp", "-r", os.environ["HUTCH_VM_IMAGE"], image], check=True)
    code = """
import hutch
with hutch.Sandbox(backend=hutch.MicroVM(accel="tcg"), memory="64m", disk="300m") as box:
    result = box.run("held = [b'x' * 2**20 for _ in range(512)]", timeout=300)
print(result.status, "cpus" in result.enforced)
"""
    done = ordinary_user.run("-c", code, env={"HUTCH_VM_IMAGE": str(image)})
    assert done.stdout == "memory_limit True\n", done.stderr


@pytest.mark.parametrize(
    "options",
    [{"network": "host"}, {"image": "debian"}, {"security": hutch.Security(user="root")}],
    ids=lambda options: next(iter(options)),
)
def test_what_it_cannot_do_is_refused(vm, options):
    with pytest.raises(hutch.PolicyError, match=f"microvm cannot provide {next(iter(options))}="):
        hutch.run("", backend=vm, **options)
