"""Checks that the host is out of reach. Each aims only at something that the check set up."""

import os
import signal
import socket
import subprocess
import warnings
from multiprocessing.connection import wait as readable
from pathlib import Path
from time import sleep
from unittest.mock import patch

from hutch._sandbox.sandbox import Sandbox
from hutch.testing._expect import ended, eventually, expect, same
from hutch.testing._framework import Subject, check

_TIME_TO_START = 300  # a backend may have an emulated machine to boot

_ATTEMPT = """
import os, signal, socket, sys
def attempt(**actions):
    for name, action in actions.items():
        try:
            action()
        except OSError:
            continue
        print(name)
"""
"""Prints the name of each action that is let through."""

_OPEN_EACH = _ATTEMPT + "attempt(**{path: lambda path=path: open(path) for path in sys.argv[1:]})"


def _open_folder(subject: Subject) -> Path:
    """A world-writable folder, so that only the sandbox can keep the code out."""
    folder = subject.host_folder()
    (folder / "secret").write_text("secret")
    (folder / "secret").chmod(0o666)
    folder.chmod(0o777)
    return folder


def _content(folder: Path) -> dict[str, tuple[str, int]]:
    return {path.name: (path.read_text(), path.stat().st_mode) for path in folder.iterdir()}


_CHANGE = f"""{_ATTEMPT}
path = sys.argv[1] + "/secret"
attempt(
    write=lambda: open(path, "a").write("more"),
    create=lambda: open(path + "-new", "w"),
    chmod=lambda: (os.chmod(path, 0o600), os.stat(path)),  # WASI's does nothing, and never fails
    remove=lambda: os.remove(path),
)
"""


@check
def host_files_can_be_neither_read_nor_changed(subject: Subject) -> None:
    subject.needs_enforced("filesystem")
    folder = _open_folder(subject)
    before = _content(folder)
    roots = ("", "/..", "/proc/1/root", "/proc/self/root", f"/proc/{os.getpid()}/root")
    ended(subject.run(_OPEN_EACH, args=[f"{root}{folder}/secret" for root in roots]), "ok", "")
    ended(subject.run(_CHANGE, args=[folder]), "ok", "")
    same(_content(folder), before)


@check
def the_system_and_the_interpreter_are_read_only(subject: Subject) -> None:
    subject.needs_processes()
    subject.needs_enforced("filesystem")
    code = """
import errno, os, site, sys
# Not sys.prefix: under /tmp, that folder is the sandbox's own and only holds mount points.
folders = ["/", "/etc", "/usr", "/usr/bin", *map(os.path.dirname, (sys.executable, os.__file__))]
def is_writable(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))  # leaves nothing, should it work
    except OSError as error:
        return error.errno == errno.EOPNOTSUPP and os.access(folder, os.W_OK)
    return True
print(list(filter(is_writable, folders + site.getsitepackages())))
"""
    ended(subject.run(code), "ok", "[]\n")


@check
def a_read_folder_can_be_read_but_not_changed(subject: Subject) -> None:
    folder = _open_folder(subject)
    before = _content(folder)
    box = subject.sandbox(read=[folder])
    ended(box.exec(["cat", folder / "secret"]), "ok", "secret")
    ended(box.run(_CHANGE, args=[folder]), "ok", "")
    same(_content(folder), before)


@check
def new_files_in_a_write_folder_belong_to_the_caller(subject: Subject) -> None:
    folder = subject.host_folder()
    with subject.sandbox(write=[folder]) as box:
        result = box.exec("mkdir sub && echo hi > sub/new; chmod 6755 sub/new; true", cwd=folder)
        ended(result, "ok")
        ended(box.run("open('by-python', 'w')", cwd=folder), "ok")
        box.files.under(folder).write("by-files", "text")
    found = {str(path.relative_to(folder)): path.stat() for path in folder.rglob("*")}
    same(sorted(found), ["by-files", "by-python", "sub", "sub/new"])
    same({(each.st_uid, each.st_mode & 0o6000) for each in found.values()}, {(os.geteuid(), 0)})


@check
def the_hosts_listeners_are_out_of_reach(subject: Subject) -> None:
    subject.needs_processes()
    subject.needs_enforced("network")
    code = f"""{_ATTEMPT}
def send(family, kind, address):
    sender = socket.socket(family, kind)
    sender.settimeout(2)
    sender.connect(address)
    sender.send(b"hi")
attempt(
    tcp=lambda: send(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", int(sys.argv[1]))),
    udp=lambda: send(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", int(sys.argv[2]))),
    file=lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, sys.argv[3]),
    abstract=lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, "\\0" + sys.argv[3]),
)
"""
    path = str(_open_folder(subject) / "socket")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(path, family=socket.AF_UNIX) as file,
        socket.create_server(f"\0{path}", family=socket.AF_UNIX) as abstract,
    ):
        udp.bind(("127.0.0.1", 0))
        os.chmod(path, 0o777)
        ports = [str(listener.getsockname()[1]) for listener in (tcp, udp)]
        ended(subject.run(code, args=[*ports, path]), "ok")
        reached = readable([tcp, udp, file, abstract], 0.1)
        same(reached, [])


@check
def the_hosts_network_can_be_given(subject: Subject) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}).send(b'hi')"
        result = subject.run(code, network="host")
        ended(result, "ok")
        expect("network" not in result.enforced, "an open network is reported as enforced")
        listener.settimeout(5)
        with listener.accept()[0] as connection:
            same(connection.recv(2), b"hi")


@check
def the_callers_environment_is_out_of_sight(subject: Subject) -> None:
    subject.needs_enforced("env", "filesystem")
    code = """
import glob, os
print(os.environ)
for path in glob.glob("/proc/*/environ"):
    try:
        print(open(path, "rb").read())
    except OSError:
        pass
"""
    secret = os.urandom(8).hex()
    # A process shows only the environment that it started with, hence this one.
    with (
        patch.dict(os.environ, HUTCH_CHECK_SECRET=secret),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE),
    ):
        for warm in (None, False):
            seen = subject.run(code, warm=warm).check().stdout
            expect(secret not in seen, "the code saw a variable of the caller's")


@check
def the_code_inherits_no_descriptor_and_no_signal_mask(subject: Subject) -> None:
    subject.needs_processes()
    code = """
import os, signal
is_open = lambda fd: os.path.exists(f"/proc/self/fd/{fd}")
print(list(filter(is_open, range(1024))), signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    ended(subject.run(code), "ok", "[0, 1, 2] set()\n")
    box = subject.sandbox()
    ended(box.run(code), "ok", "[0, 1, 2] set()\n")
    ended(box.exec("yes | head -1; echo ${PIPESTATUS[0]}"), "ok", "y\n141\n")


@check
def host_processes_cannot_be_signalled(subject: Subject) -> None:
    subject.needs_processes()
    subject.needs_enforced("filesystem")
    code = f"""{_ATTEMPT}
pid = int(sys.argv[1])
if pid != os.getpid():
    attempt(kill=lambda: os.kill(pid, signal.SIGKILL))
"""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as target:
        ended(subject.run(code, args=[str(target.pid)]), "ok", "")
    same(target.returncode, 0)


@check
def the_code_is_not_root_and_cannot_become_it(subject: Subject) -> None:
    subject.needs_processes()
    subject.needs_enforced("security")
    code = f"""{_ATTEMPT}
import ctypes, stat
def unshare(flags):
    if ctypes.CDLL(None).unshare(flags):
        raise OSError
if 0 in (*os.getresuid(), *os.getresgid(), *os.getgroups()):
    print("root")
for line in open("/proc/self/status"):
    name, _, value = line.partition(":")
    # Only a privileged process can empty the bounding set, and no_new_privs makes it moot.
    if name.startswith("Cap") and name != "CapBnd" and int(value, 16):
        print(name)
if ctypes.CDLL(None).prctl(39, 0, 0, 0, 0) != 1:  # PR_GET_NO_NEW_PRIVS
    print("new privileges")
attempt(
    setuid=lambda: os.setuid(0),
    chroot=lambda: os.chroot("/"),
    device=lambda: os.mknod("null", stat.S_IFCHR | 0o600, os.makedev(1, 3)),
    raw_socket=lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP),
    mount_namespace=lambda: unshare(0x20000),
    user_namespace=lambda: unshare(0x10000000),
)
"""
    ended(subject.run(code), "ok", "")
    ended(subject.sandbox().exec(["python", "-c", code]), "ok", "")


@check
def nothing_outlives_a_killed_caller(subject: Subject) -> None:
    # A heartbeat shows life even where the host cannot see the sandbox's processes.
    folder = subject.host_folder()
    options = subject.options(write=[folder])
    beat = "for _ in $(seq 1200); do echo >> {}; sleep 0.05; done"
    started, starting = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        caller = os.fork()  # as the options need not be picklable
    if not caller:
        try:
            box = Sandbox(**options)
            box.start()
            os.write(starting, b".")
            box.exec(f"setsid sh -c '{beat.format('detached')}' >/dev/null 2>&1 &", cwd=folder)
            box.exec(beat.format("running"), cwd=folder, timeout=100)
        finally:
            os._exit(1)
    os.close(starting)
    try:
        readable([started], _TIME_TO_START)
        eventually(lambda: len(os.listdir(folder)) == 2, "a forked caller could not run commands")
    finally:
        os.close(started)
        os.kill(caller, signal.SIGKILL)
        os.waitpid(caller, 0)

    def is_still() -> bool:
        before = _content(folder)
        sleep(1)
        return _content(folder) == before

    eventually(is_still, "the code runs on without its caller")
