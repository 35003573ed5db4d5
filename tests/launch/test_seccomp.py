"""The filters and compiled profiles, installed in real processes."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest

from hutch._launch.seccomp import bpf, docker_profile, filters
from hutch._launch.seccomp.docker_profile import compile_profile
from hutch._launch.seccomp.syscall_numbers import numbers
from hutch._model.errors import PolicyError

MACHINE = os.uname().machine
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or MACHINE not in filters.MACHINES, reason="needs Linux's seccomp"
)

HIGH = 1 << 32
BAD = 0x7FFFFFF0  # no descriptor, user or set of flags, and nothing is mapped there
NO_NAMESPACES = 77

PRELUDE = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
def install():
    if program := bytes.fromhex(sys.argv[1]):
        buffer = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
        assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, header, 0, 0) == 0
"""

# The calls run without privilege, and in namespaces where pid 1 is the test's own process.
PROBE = """
if os.getuid() == 0:
    os.setgroups([]); os.setgid(65534); os.setuid(65534)
if libc.unshare(0x10000000 | 0x20000000 | 0x40000000):
    sys.exit({skip})
for _ in range(2):
    if child := os.fork():
        os._exit(os.waitpid(child, 0)[1] != 0)
    os.setsid()
install()
for call in {calls}:
    failed = libc.syscall(*map(ctypes.c_long, call)) == -1
    print(ctypes.get_errno() if failed else 0)
"""


def run(program, code, cwd=None):
    command = [sys.executable, "-I", "-c", PRELUDE + code, program.hex()]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=cwd)


def errors(program, *calls):
    raw = [(numbers(MACHINE)[name], *args, *[0] * (6 - len(args))) for name, *args in calls]
    done = run(program, PROBE.format(calls=raw, skip=NO_NAMESPACES))
    if done.returncode == NO_NAMESPACES:
        pytest.skip("needs user namespaces")
    assert done.returncode == 0, done.stderr
    return [int(line) for line in done.stdout.split()]


def default(host_writable=True):
    return filters.default_filter(host_writable=host_writable)


DENIED = [
    (errno.EPERM, "mount", BAD, BAD, BAD),
    (errno.EPERM, "umount2", BAD, BAD),
    (errno.EPERM, "open_tree", BAD, BAD, BAD),
    (errno.EPERM, "fsconfig", -1),
    (errno.EPERM, "mount_setattr", BAD, BAD, BAD),
    (errno.EPERM, "unshare", 0),
    (errno.EPERM, "setns", BAD),
    (errno.EPERM, "clone", 0x10000000 | 0x200),  # a user namespace cannot share CLONE_FS
    (errno.EPERM, "ioctl", BAD, 0x5412),
    (errno.EPERM, "ioctl", BAD, HIGH | 0x5412),
    (errno.EPERM, "ioctl", BAD, 0x541C),
    (errno.EPERM, "personality", 0x400000),
    (errno.ENOSYS, "clone3"),
    (errno.EAFNOSUPPORT, "socket", 17, BAD),
    (errno.EAFNOSUPPORT, "socket", 40, BAD),
    (errno.EAFNOSUPPORT, "socketpair", 30, BAD),
    (errno.EPROTONOSUPPORT, "socket", HIGH | 16, BAD, 12),
    (errno.EPERM, "prlimit64", 1, 7, BAD),
    (errno.EPERM, "sched_setaffinity", 1, 8, BAD),
    (errno.EPERM, "sched_setscheduler", 1),
    (errno.EPERM, "sched_setparam", 1),
    (errno.EPERM, "sched_setattr", 1),
    (errno.EPERM, "setpriority", 0, 1, 19),
    (errno.EPERM, "setpriority", 1, 1, 19),
    (errno.EPERM, "setpriority", 2, BAD, 19),
    (errno.EPERM, "ioprio_set", 1, 1, 7 << 13),
    (errno.EPERM, "ioprio_set", 3, BAD, 7 << 13),
    (errno.EPERM, "migrate_pages", 1, 64, BAD, BAD),
    (errno.EPERM, "move_pages", 1, 0, 0, 0, 0, BAD),
    (errno.EPERM, "chmod", BAD, 0o4755),
    (errno.EPERM, "fchmod", BAD, 0o2755),
    (errno.EPERM, "fchmodat", BAD, BAD, 0o4755),
    (errno.EPERM, "fchmodat2", BAD, BAD, 0o4755),
    (errno.EPERM, "creat", BAD, 0o4755),
    (errno.EPERM, "open", BAD, 0o100, 0o4755),
    (errno.EPERM, "openat", BAD, BAD, 0o100, 0o2755),
    (errno.EPERM, "mknod", BAD, 0o104755),
    (errno.EPERM, "mknodat", BAD, BAD, 0o104755),
    (errno.ENOSYS, "openat2"),
]


@pytest.mark.parametrize("case", [case for case in DENIED if case[1] in numbers(MACHINE)], ids=str)
def test_call_fails_because_of_the_filter(case):
    expected, *call = case
    assert errors(b"", call) != [expected]
    assert errors(default(), call) == [expected]


def test_privileged_calls_are_stopped_by_the_filter_itself():
    # The kernel may say EPERM too, so the filter's refusal is given an errno of its own.
    refuse, marked = (bpf.assemble(bpf.fail(code)) for code in (errno.EPERM, errno.EDOM))
    names = """keyctl add_key request_key bpf perf_event_open userfaultfd open_by_handle_at fsopen
        pivot_root init_module finit_module delete_module kexec_load reboot swapon syslog acct"""
    calls = [(name, BAD, BAD, BAD, BAD) for name in names.split()]
    assert set(errors(default().replace(refuse, marked), *calls)) == {errno.EDOM}


def test_harmless_neighbours_of_denied_calls_reach_the_kernel():
    calls = [
        ("ioctl", BAD, 0x5413),
        ("socket", 16, 3, 0),
        ("socket", 10, 1),
        ("personality", 0xFFFFFFFF),
        ("personality", 0x40000),
        ("setpriority", 0, 0, 19),
        ("sched_setaffinity", 0, 8, BAD),
        ("prlimit64", 1, 7),
        ("openat", BAD, BAD, 0, 0o4755),
        ("fchmod", BAD, 0o1777),
        ("ptrace", 2, BAD),
    ]
    assert errors(default(), *calls) == errors(b"", *calls)


def test_core_limit_seems_to_change_but_stays():
    code = """
from resource import *
setrlimit(RLIMIT_CORE, (1, 1))
install()
setrlimit(RLIMIT_CORE, (0, 0))
setrlimit(RLIMIT_NOFILE, (50, 50))
print(getrlimit(RLIMIT_CORE), getrlimit(RLIMIT_NOFILE))
"""
    assert run(default(), code).stdout == "(1, 1) (50, 50)\n"


@pytest.mark.skipif(MACHINE != "x86_64", reason="runs x86 machine code")
def test_i386_system_call_kills_the_process():
    code = """
import mmap, resource
resource.setrlimit(resource.RLIMIT_CORE, (1, 1))
page = mmap.mmap(-1, 4096, prot=7)
page.write(bytes.fromhex("b814000000 cd80 c3"))  # getpid through int 0x80
install()
ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
"""
    if run(b"", code).returncode:
        pytest.skip("this kernel has no i386 table")
    assert run(default(), code).returncode == -signal.SIGSYS


def test_ordinary_python_works(tmp_path):
    code = """
install()
import asyncio, multiprocessing, shutil, socket, sqlite3, subprocess
async def main():
    server = await asyncio.start_server(lambda _, writer: writer.write(b"hi"), "127.0.0.1")
    reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname())
    return await reader.readexactly(2), await asyncio.to_thread(abs, -1)
assert asyncio.run(main()) == (b"hi", 1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
assert subprocess.check_output("echo a | cat", shell=True) == b"a\\n"
sqlite3.connect("db").executescript("pragma journal_mode=wal; begin exclusive; create table t(x);")
shutil.copy2("db", "copy")
assert socket.if_nameindex() and os.openpty()
"""
    done = run(default(), code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.needs("node")
def test_node_does_file_work_without_io_uring(tmp_path):
    script = "require('fs').promises.writeFile('f', '').then(() => console.log('done'))"
    code = f"install(); os.execlp('node', 'node', '-e', {script!r})"
    assert run(default(), code, cwd=tmp_path).stdout == "done\n"


@pytest.fixture
def compiled(tmp_path):
    try:
        docker_profile._libseccomp()
    except PolicyError:
        pytest.skip("needs libseccomp")

    def compile_content(content, capabilities=()):
        path = tmp_path / "profile.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return compile_profile(str(path), capabilities)

    return compile_content


def denying(**rule):
    rule = {"names": ["getpgid"], "action": "SCMP_ACT_ERRNO", **rule}
    return {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}


def argument(op, value, index=0, **more):
    return {"index": index, "op": f"SCMP_CMP_{op}", "value": value, **more}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, errno.EPERM),
        ({"names": None, "name": "getpgid", "args": None}, errno.EPERM),
        ({"names": ["vm86", "getpgid"], "errnoRet": errno.EDOM}, errno.EDOM),
        ({"names": ["not_a_call", "getpgid"], "action": "SCMP_ACT_ALLOW"}, 0),
        ({"args": [argument("EQ", 0)]}, errno.EPERM),
        ({"args": [argument("GT", 0)]}, 0),
        ({"args": [argument("MASKED_EQ", 6, valueTwo=0)]}, errno.EPERM),
        ({"args": [argument("MASKED_EQ", 6, valueTwo=2)]}, 0),
        ({"args": [argument("EQ", 0), argument("EQ", 5, index=1)]}, 0),
        ({"args": [argument("EQ", 5), argument("EQ", 0)]}, errno.EPERM),
        ({"includes": {"caps": ["CAP_NET_ADMIN"]}}, errno.EPERM),
        ({"includes": {"caps": ["CAP_NET_ADMIN", "CAP_SYS_ADMIN"]}}, 0),
        ({"excludes": {"caps": ["CAP_NET_ADMIN", "CAP_SYS_ADMIN"]}}, 0),
        ({"includes": {"arches": ["amd64", "arm64"], "minKernel": "4.8"}}, errno.EPERM),
        ({"includes": {"arches": ["s390x"]}}, 0),
        ({"includes": {"minKernel": "99.0"}}, 0),
    ],
    ids=str,
)
def test_profile_rule_applies_as_in_docker(compiled, rule, expected):
    assert errors(compiled(denying(**rule), ["NET_ADMIN"]), ("getpgid", 0)) == [expected]


def test_profile_denies_calls_newer_than_libseccomp(compiled):
    program = compiled(denying(names=["listns"], errnoRet=errno.EDOM))
    assert errors(program, ("listns", BAD, BAD, BAD, BAD)) == [errno.EDOM]


def test_allow_list_denies_the_rest_and_hides_newer_calls(compiled):
    names = [name for name, number in numbers(MACHINE).items() if number < 424]
    names.remove("getpgid")
    profile = denying(names=names, action="SCMP_ACT_ALLOW")
    program = compiled(profile | {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.EDOM})
    assert errors(program, ("getpid",), ("getpgid",), ("clone3",)) == [0, errno.EDOM, errno.ENOSYS]


def test_profile_saved_on_windows_compiles(compiled):
    text = json.dumps(denying(), indent=2).replace("\n", "\r\n")
    assert compiled(text.encode("utf-8-sig")) == compiled(denying())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        pytest.param(b"[" * 500_000, "not valid JSON", id="nested"),
        pytest.param(b" " * 2**20 + b"{}", "larger than", id="oversized"),
        ([], "JSON object"),
        ({}, '"defaultAction" is missing'),
        (denying(action="DENY"), "use one of SCMP_ACT_ALLOW"),
        (denying(action="SCMP_ACT_NOTIFY"), "nothing here answers"),
        (denying(names=["mkdri"]), "did you mean 'mkdir"),
        (denying(names="mkdir"), "make it a list"),
        (denying(names=[1]), "only strings"),
        (denying(names=None), "either"),
        (denying(errnoRet=70000), "0 to 4095"),
        (denying(args=[argument("ABOUT", 0)]), "use one of SCMP_CMP_NE"),
        (denying(args=[argument("EQ", 0, index=6)]), "0 to 5"),
        (denying(names=["mkdir"] * 200, args=[argument("EQ", 0)] * 200), "10,000 rules"),
        (denying(includes={"minKernel": 5}), "write a version"),
    ],
)
def test_bad_profile_is_explained_in_one_line(compiled, content, cause):
    with pytest.raises(PolicyError, match=rf"\Aseccomp profile \S+: .*{cause}.*\Z"):
        compiled(content)


def test_missing_profile_is_explained(tmp_path):
    with pytest.raises(PolicyError, match="No such file"):
        compile_profile(str(tmp_path / "absent.json"), ())


def test_missing_libseccomp_names_the_package(compiled, monkeypatch):
    monkeypatch.setattr(docker_profile, "_LIBRARY", "libabsent.so")
    docker_profile._libseccomp.cache_clear()
    with pytest.raises(PolicyError, match="install the libseccomp2"):
        compiled(denying())
