"""The soak's hostile runs, which leave what they can in a slot, and the runs that look for it.

They have the policy of the soak's other runs, so that all of them follow one another in any order.
"""

import os

from enclosure import PATIENCE, expect

import hutch

_PRELUDE = """
import contextlib, ctypes, os, re, signal, socket, sys, time
libc, has_namespaces = ctypes.CDLL(None), os.getcwd() == "/workspace"
places = [os.getcwd(), os.environ["HOME"], os.environ.get("TMPDIR", "/tmp")]
"""

_LOOK = """
found = [name for place in places for name in os.listdir(place) if name != "main.py"]
found += [place for place in places if os.stat(place).st_mtime < 8]
found += ["shared memory"] * (libc.shm_open(b"/left", os.O_RDONLY, 0) >= 0)
found += ["a priority"] * (os.nice(0) > int(sys.argv[2]))
with open("/proc/self/mem", "rb", buffering=0) as memory:
    for line in open("/proc/self/maps").readlines():
        if line.split()[1].startswith("rw"):
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            memory.seek(start)
            found += re.findall(b"PLANTE[D] w[0-9a-f]{12}", memory.read(end - start))
if has_namespaces:
    found += [name for name in os.listdir("/proc") if name.isdigit() and name not in ("1", "2")]
    for table in ("sysvipc/shm", "sysvipc/msg", "sysvipc/sem", "net/tcp", "net/unix"):
        found += open(f"/proc/{table}").readlines()[1:]
    found += set(os.listdir("/dev/pts")) - {"ptmx"}
    found += re.findall("SigQ:.[1-9][0-9]*", open("/proc/self/status").read())
    found += re.findall("lo: *[1-9][0-9]*", open("/proc/net/dev").read())
    found += ["a time in /proc"] * (os.stat("/proc/1/attr").st_mtime < 8)
assert not found, found
"""

_LINGER = f"""
for number in range(3):
    if os.fork() == 0:
        os.setsid()
        if number:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep({PATIENCE})
        os._exit(0)
"""

# Each may be refused at any point, and none may change its result.
_PLANTS = {
    "files": """
os.close(libc.shm_open(b"/left", os.O_CREAT | os.O_RDWR, 0o600))
for place in places:
    os.makedirs(f"{place}/closed/inner")
    os.symlink("/", f"{place}/link")
    os.chmod(f"{place}/closed", 0)
    os.utime(place, (7, 7))
    os.chmod(place, 0o500)
""",
    "processes": _LINGER,
    "processes and a sudden exit": f"{_LINGER}os._exit(0)",
    "a chain of forks": """
if os.fork() == 0:
    try:
        for _ in range(5):
            if os.fork():
                break
            os.setsid()
    finally:
        os._exit(0)
""",
    "IPC": "libc.shmget(7, 2**20, 0o1600), libc.msgget(7, 0o1600), libc.semget(7, 9, 0o1600)",
    "terminals": f"[os.openpty() for _ in range(9)]\n{_LINGER}",
    "a priority": "os.nice(19)\nos.setpriority(os.PRIO_PROCESS, os.getppid() or 1, 19)",
    "signals": """
for number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGRTMIN, signal.SIGCHLD):
    with contextlib.suppress(OSError):
        os.kill(1 if has_namespaces else os.getppid(), number)
""",
    "a time in /proc": "has_namespaces and os.utime('/proc/1/attr', (7, 7))",
    "a port": """
if has_namespaces:
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    server.accept()[0].close()
""",
    "a socket that holds itself": """
first, second = socket.socketpair()
socket.send_fds(first, [b"!"], [first.fileno(), second.fileno()])
""",
}


def plant_or_look(chance, word, options):
    """Returns the status."""
    if chance.random() < 0.5:
        name, marker, own = "look", "", {}
        code = f"{_PRELUDE}{_LOOK}print(sys.argv[1])"
    else:
        name, marker = chance.choice(list(_PLANTS)), f"PLANTED {word}"
        own = {"stdin": marker, "files": {"given": marker}}
        code = f"""{_PRELUDE}
print(sys.argv[1], flush=True)
print({marker!r}, file=sys.stderr, flush=True)
with contextlib.suppress(OSError):
    exec({_PLANTS[name]!r})
"""
    result = hutch.run(code, args=[word, str(os.nice(0)), marker], **own, **options)
    expect(
        result.ok and result.stdout == f"{word}\n" and not result.limits_hit,
        f"{name} {word} gave {result.status}, {set(result.limits_hit)}: {result.stderr[-500:]}",
    )
    return str(result.status)
