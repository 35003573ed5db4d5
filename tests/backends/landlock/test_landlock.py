"""What `landlock` closes by other means than namespaces, at each version of Landlock.

The code has the caller's own user id in most of these, so file modes protect nothing.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import hutch
from hutch._backends.landlock.abi import usable_abi

pytestmark = pytest.mark.usefixtures("landlock")

ATTEMPT = """
import ctypes, errno, fcntl, os, resource, signal, socket, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "")
for attempt in sys.argv[1:]:
    try:
        exec(attempt)
        print("done")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


@pytest.fixture(autouse=True, params=["3", "5", "6", ""], ids=lambda abi: f"abi{abi or '-own'}")
def _capped(request, monkeypatch):
    monkeypatch.setenv("HUTCH_BACKEND", "landlock")
    monkeypatch.setenv("HUTCH_LANDLOCK_ABI", request.param)


@pytest.fixture
def bystander():
    """With the code's user and no privilege, or the kernel itself would protect it."""
    user = {"user": int(python("import os; print(os.getuid())"))} if os.geteuid() == 0 else {}
    bare = ["setpriv", "--bounding-set=-all"] if user.get("user") == 0 else []
    alone = {"start_new_session": True, "env": {"KEY": "x"}, "stdout": subprocess.PIPE}
    with subprocess.Popen([*bare, "sh", "-c", "echo; exec sleep 60"], **alone, **user) as process:
        process.stdout.readline()
        yield process
        process.kill()


def outcomes(attempts, **options):
    result = hutch.run(ATTEMPT, args=attempts, **options).check()
    return dict(zip(attempts, result.stdout.split(), strict=True))


def assert_refused(attempts, **options):
    assert [each for each, how in outcomes(attempts, **options).items() if how == "done"] == []


def python(code, **options):
    return hutch.run(textwrap.dedent(code), **options).check().stdout


@pytest.mark.parametrize("shown", [False, True])
def test_the_callers_files_keep_their_content_and_attributes(tmp_path, shown):
    (file := tmp_path / "file").write_text("secret")
    before = file.stat()
    path, opened = repr(str(file)), f"os.open({str(file)!r}, os.O_RDONLY)"
    attempts = [
        f"open({path}, 'a')",
        f"os.truncate({path}, 0)",
        f"os.unlink({path})",
        f"os.link({path}, 'hard')",
        f"os.rename({path}, 'moved')",
        f"os.chmod({path}, 0o777)",
        f"os.symlink({path}, 'soft'); os.chmod('soft', 0o777)",
        f"os.chmod('../' * 20 + {path}, 0o777)",
        f"os.chmod('file', 0o777, dir_fd=os.open({str(tmp_path)!r}, os.O_PATH))",
        f"os.chmod('/proc/self/fd/%d' % os.open({path}, os.O_PATH), 0o777)",
        f"os.fchmod({opened}, 0o777)",
        f"os.chown({path}, -1, os.getgid())",
        f"os.utime({path}, (1, 1))",
        f"os.utime({opened}, (1, 1))",
        f"os.setxattr({path}, 'user.mark', b'x')",
        f"fcntl.ioctl({opened}, 0x40086602, struct.pack('l', 0x80040))",  # chattr +d
        f"fcntl.fcntl({opened}, fcntl.F_SETLEASE, fcntl.F_RDLCK)",
        *([] if shown else [opened, f"os.listdir({str(tmp_path)!r})"]),
    ]
    assert_refused(attempts, read=[tmp_path] if shown else [])
    after = file.stat()
    assert (after.st_ctime_ns, after.st_mode) == (before.st_ctime_ns, before.st_mode)


def test_the_code_can_change_the_attributes_of_its_own_files():
    code = """
        import os, shutil, subprocess
        os.mkdir("d"); open("d/a", "w").close(); os.symlink("d/a", "link")
        os.chmod("link", 0o4751)
        os.utime("a", (1, 2), dir_fd=os.open("d", os.O_RDONLY))
        os.utime("link", (3, 4), follow_symlinks=False)
        os.chown("d/a", os.getuid(), -1)
        shutil.copy2("d/a", "b")
        subprocess.run("tar cf t b && rm b && tar xpf t && cp -a b c", shell=True, check=True)
        print(oct(os.stat("c").st_mode), os.stat("c").st_mtime, os.lstat("link").st_mtime)
    """
    assert python(code) == "0o100751 2.0 4.0\n"


def test_the_callers_processes_are_out_of_reach(bystander):
    pid = bystander.pid
    attempts = [
        f"os.kill({pid}, signal.SIGTERM)",
        f"os.killpg({pid}, signal.SIGTERM)",
        f"checked(libc.tgkill({pid}, {pid}, signal.SIGTERM))",
        f"checked(libc.sigqueue({pid}, signal.SIGTERM, 0))",
        f"checked(libc.syscall(424, libc.syscall(434, {pid}, 0), signal.SIGTERM, 0, 0))",
        f"resource.prlimit({pid}, resource.RLIMIT_NOFILE, (9, 9))",
        f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
        f"os.setpriority(os.PRIO_PGRP, {pid}, 19)",
        f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
        f"open('/proc/{pid}/environ').read()",
        f"os.readlink('/proc/{pid}/cwd')",
        f"open('/proc/{pid}/oom_score_adj', 'w')",
        f"checked(libc.ptrace(0x4206, {pid}, 0, 0))",  # PTRACE_SEIZE
    ]
    assert_refused(attempts)
    by_sigio = (
        f"a, b = socket.socketpair(); fcntl.fcntl(a, fcntl.F_SETOWN, {pid}); "
        "fcntl.fcntl(a, fcntl.F_SETFL, os.O_ASYNC); b.send(b'x')"
    )
    outcomes([by_sigio])
    bystander.kill()
    assert bystander.wait() == -signal.SIGKILL


def test_the_code_cannot_harm_its_guest():
    attempts = [
        "os.kill(os.getppid(), 0)",
        "os.killpg(os.getppid(), 0)",
        "os.killpg(os.getpgid(os.getppid()), 0)",
        "resource.prlimit(os.getppid(), resource.RLIMIT_MSGQUEUE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, os.getppid(), 19)",
        "open(f'/proc/{os.getppid()}/mem')",
        "fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)",
    ]
    assert_refused(attempts)  # in a slot, where its parent is the forker
    assert_refused(attempts, isolation="process")


def test_the_code_cannot_list_its_guests_descriptors(ordinary_user):
    code = "import os; print(os.access(f'/proc/{os.getsid(os.getppid())}/fd', os.R_OK))"
    caller = f"import hutch; print(hutch.run({code!r}, backend='landlock').stdout, end='')"
    assert ordinary_user.run("-c", caller).stdout == "False\n"


def test_the_code_holds_no_privilege():
    status = python("print(open('/proc/self/status').read())")
    for line in (f"CapPrm:\t{0:016}", f"CapEff:\t{0:016}", "NoNewPrivs:\t1"):
        assert line in status


def test_commands_can_signal_and_limit_each_other_but_not_a_neighbours():
    with hutch.Sandbox() as box, hutch.Sandbox() as neighbour:
        server = box.spawn("echo $$; exec sleep 60")
        pid = int(server.read(20))
        assert not neighbour.exec(f"kill {pid}").ok
        assert not neighbour.exec(["ls", box.workdir]).ok
        box.exec(f"renice -n 5 -p {pid} && kill -- -{pid}").check()
        assert server.wait(20).exit_code == 128 + signal.SIGTERM


@pytest.mark.parametrize("network", [False, "host"])
def test_the_callers_socket_files_are_out_of_reach(tmp_path, network):
    with (
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        paths = [str(tmp_path / "s"), str(tmp_path / "d"), f"\0hutch-test-{os.getpid()}"]
        for sock, path in zip((stream, datagrams, abstract), paths, strict=True):
            sock.bind(path)
        stream.listen()
        abstract.listen()
        attempts = [
            f"socket.socket(socket.AF_UNIX).connect({paths[0]!r})",
            f"os.symlink({paths[0]!r}, 'link'); socket.socket(socket.AF_UNIX).connect('link')",
            f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', {paths[1]!r})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {paths[1]!r})",
            f"socket.socket(socket.AF_UNIX).connect({paths[2]!r})",
        ]
        assert_refused(attempts, network=network)


def test_the_code_can_listen_on_a_socket_file_but_not_on_a_host_wide_name():
    names = [f"\0hutch-test-{os.getpid()}", "", "own"]
    attempts = [f"socket.socket(socket.AF_UNIX).bind({name!r})" for name in names]
    assert list(outcomes(attempts).values()) == ["EACCES", "EACCES", "done"]


def test_only_the_hosts_network_reaches_a_listener():
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        attempts = [
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
        ]
        assert_refused(attempts)
        assert set(outcomes(attempts, network="host").values()) == {"done"}


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_works(method):
    code = f"""
        import multiprocessing
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            with context.Pool(2) as pool, context.Manager() as manager:
                print(pool.map(abs, [-1, -2]), manager.list([3])[0])
    """
    assert python(code) == "[1, 2] 3\n"


def test_shared_memory_is_private():
    name = f"hutch-test-{os.getpid()}"
    (callers := Path("/dev/shm", name)).write_text("secret")
    code = f"""
        from multiprocessing.shared_memory import SharedMemory
        own = SharedMemory({name!r}, create=True, size=6)
        own.buf[:3] = b"own"
        again = SharedMemory({name!r})
        print(bytes(again.buf))
        own.unlink()
    """
    try:
        assert python(code) == "b'own\\x00\\x00\\x00'\n"
        assert_refused([f"open({str(callers)!r})", "os.listdir('/dev/shm')"])
        assert callers.read_text() == "secret"
    finally:
        callers.unlink()


def test_a_process_cannot_hide_a_deleted_file_from_the_disk_limit():
    with tempfile.TemporaryFile() as file:
        if os.fstat(file.fileno()).st_nlink:
            pytest.skip("the temporary folder's file system does not show that a file is deleted")
    code = """
        import ctypes, tempfile, time
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        file = tempfile.TemporaryFile()
        file.write(bytes(20 * 2**20))
        time.sleep(20)
    """
    assert hutch.run(textwrap.dedent(code), disk="5m").status == "disk_limit"


def test_system_v_ipc_is_absent():
    attempts = [f"checked(libc.{call})" for call in ("shmget(7, 0, 0)", "msgget(7, 0)")]
    assert set(outcomes(attempts).values()) == {"ENOSYS"}


def test_the_code_has_terminals_of_its_own_and_not_the_callers():
    master, slave = os.openpty()
    try:
        attempts = [f"open({os.ttyname(slave)!r}, 'w')", "os.write(os.openpty()[1], b'x')"]
        attempts += [f"os.open({os.ttyname(slave)!r}, os.O_ACCMODE | os.O_NOCTTY)"]  # for ioctls
        assert list(outcomes(attempts).values()) == ["EACCES", "done", "EACCES"]
    finally:
        os.close(master)
        os.close(slave)


KILL_THE_GUEST = """
import os, signal, hutch
from pathlib import Path
from hutch.testing._expect import eventually

with hutch.Sandbox(backend="landlock") as box:
    guest = pid = int(box.exec("setsid sleep 60 & echo $!").stdout)
    eventually(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\\n", "it did not start")
    while guest == pid or os.getsid(guest) != guest:
        guest = int(Path(f"/proc/{guest}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(guest, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"), "the code outlived its guest")
"""


def test_a_guest_that_is_killed_leaves_no_process():
    subprocess.run([sys.executable, "-c", KILL_THE_GUEST], check=True)


def test_a_guest_that_is_killed_leaves_no_process_where_no_cgroup_holds_them(ordinary_user):
    done = ordinary_user.run("-c", KILL_THE_GUEST)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("field", ["read", "write"])
def test_the_folder_that_holds_other_sandboxes_cannot_be_shown(field, tmp_path):
    code = f"""
        import hutch
        try:
            hutch.run("", {field}=[{str(tmp_path)!r}])
        except hutch.PolicyError as error:
            print(error)
    """
    env = os.environ | {"TMPDIR": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], env=env)
    assert b"other sandboxes" in said


def test_what_rules_on_paths_cannot_do_is_refused(tmp_path):
    (tmp_path / ".env").touch()
    with pytest.raises(hutch.PolicyError, match="cannot hide"):
        hutch.run("", read=[tmp_path], hide=[".env"])
    with pytest.raises(hutch.PolicyError, match="only at its own path"):
        hutch.run("", read={"/data": tmp_path})
    with pytest.raises(hutch.PolicyError, match="read-only in a writable"):
        hutch.run("", write=[tmp_path], read=[tmp_path / ".env"])
    with pytest.raises(hutch.PolicyError, match="security"):
        hutch.run("", security=hutch.Security(user="root"))
    (tmp_path / ".git").mkdir()
    with pytest.raises(hutch.PolicyError, match="name that path in write="):
        hutch.run("", project=tmp_path)
    hutch.run("open('made', 'w')", project=tmp_path, write=[tmp_path / ".git"]).check()
    assert (tmp_path / "made").stat().st_uid == os.getuid()


def test_a_landlock_that_would_let_any_file_be_truncated_is_refused(monkeypatch):
    monkeypatch.setenv("HUTCH_LANDLOCK_ABI", "2")
    with pytest.raises(hutch.BackendUnavailableError, match="ABI 3"):
        usable_abi()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_root_becomes_nobody_or_says_that_it_cannot(tmp_path):
    code = "import os; print(os.getuid(), os.getgroups())"
    public = hutch.run(code, python="/usr/bin/python3")
    assert (public.stdout, "security" in public.enforced) == ("65534 []\n", True)
    private = hutch.run(code, python=sys.executable, read=[tmp_path])
    assert (private.stdout.split()[0], "security" in private.enforced) == ("0", False)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can drop them")
def test_root_leaves_its_groups_and_its_bounding_set():
    code = "import os; print(os.getgroups(), open('/proc/self/status').read())"
    caller = f"import hutch; print(hutch.run({code!r}, python='/usr/bin/python3').stdout)"
    seen = subprocess.check_output([sys.executable, "-c", caller], extra_groups=[0, 4], text=True)
    assert seen.startswith("[] ")
    assert f"CapBnd:\t{0:016}" in seen
