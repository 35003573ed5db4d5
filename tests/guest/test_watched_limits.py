"""`memory` and `disk` where a watchdog holds them: peaks between polls, and what /proc hides."""

import pytest
from support_callers import call, parametrize  # noqa: F401

# ruff: noqa: F811

PRELUDE = """
import ctypes, mmap, os, socket, time
MiB = 2**20
libc = ctypes.CDLL(None)
libc.mmap.argtypes, libc.mmap.restype = [ctypes.c_long] * 6, ctypes.c_long
libc.munmap.argtypes = [ctypes.c_long] * 2
def mapped(file, size, flags=mmap.MAP_SHARED):
    return libc.mmap(0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, 0)
def memfd():
    return open(libc.memfd_create(b"hog", 0), "w+b", 0)
def deleted():
    file = open("hog", "w+b", 0)
    os.remove("hog")
    return file
def fill(end):
    end.setblocking(False)
    try:
        while end.send(bytes(65536)): pass
    except BlockingIOError: pass
"""


def each_file(make, keep):
    return f"""
ours, theirs = socket.socketpair()
for _ in range(64):
    with {make}() as file:
        file.write(b"x" * 4 * MiB)
        {keep}
"""


# Each holds about 256 MiB, and none of it shows among a process's resident pages.
MEMORY_HOGS = {
    "dropped from a shared mapping": """
shared = mmap.mmap(-1, 256 * MiB)
for start in range(0, 256 * MiB, MiB):
    shared.write(b"x" * MiB)
    shared.madvise(mmap.MADV_DONTNEED, start, MiB)
""",
    "unmapped but for one page": """
for _ in range(64):
    start = mapped(-1, 4 * MiB, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
    ctypes.memset(start, 1, 4 * MiB)
    libc.munmap(start + 4096, 4 * MiB - 4096)
""",
    "written by children": """
shared = mmap.mmap(-1, 256 * MiB)
for start in range(0, 256 * MiB, 4 * MiB):
    if not os.fork():
        shared[start : start + 4 * MiB] = b"x" * 4 * MiB
        os._exit(0)
    os.wait()
""",
    "memfds mapped and closed": each_file("memfd", "mapped(file.fileno(), 4096)"),
    "memfds in transit": each_file("memfd", "socket.send_fds(ours, [b'!'], [file.fileno()])"),
    "memfds of a process that would not be dumpable": "libc.prctl(4, 0, 0, 0, 0)"
    + each_file("memfd", "os.dup(file.fileno())"),
    "socket buffers": """
pairs = [socket.socketpair() for _ in range(500)]
for pair in pairs:
    fill(pair[0]), fill(pair[1])
""",
    "buffers whose sender has closed": """
kept = []
for _ in range(1000):
    sender, receiver = socket.socketpair()
    fill(sender), sender.close(), kept.append(receiver)
""",
    "connections not yet accepted": """
listener = socket.socket(socket.AF_UNIX)
listener.bind("socket"), listener.listen(1000)
for _ in range(1000):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("socket"), fill(client)
""",
    "page tables": """
sparse = mmap.mmap(-1, 2**37, mmap.MAP_PRIVATE, mmap.PROT_READ)
sparse.madvise(mmap.MADV_NOHUGEPAGE)
sum(sparse[start] for start in range(0, 2**37, 2 * MiB))
""",
}
NAMESPACED_MEMORY_HOGS = {
    "TCP buffers": """
listener, kept = socket.create_server(("127.0.0.1", 0)), []
for _ in range(100):
    kept += [socket.create_connection(listener.getsockname()), listener.accept()[0]]
    fill(kept[-2])
""",
    "TCP connections not yet accepted": """
listener = socket.create_server(("127.0.0.1", 0), backlog=2000)
for _ in range(2000):
    with socket.create_connection(listener.getsockname()) as client:
        client.send(bytes(100_000))
""",
    "System V semaphores": "for _ in range(128): libc.semget(0, 32000, 0o600)",
    "System V messages": """
for _ in range(16000):
    queue = libc.msgget(0, 0o600)
    for _ in range(2): libc.msgsnd(queue, b"\\1" * 8200, 8192, 0)
""",
}
DISK_HOGS = {
    "mapped": each_file("deleted", "mapped(file.fileno(), 4 * MiB)"),
    "one page mapped, privately": each_file(
        "deleted", "mapped(file.fileno(), 4096, mmap.MAP_PRIVATE)"
    ),
    "in transit": each_file("deleted", "socket.send_fds(ours, [b'!'], [file.fileno()])"),
    "written through the mapping": """
with deleted() as file:
    file.truncate(256 * MiB)
    start = mapped(file.fileno(), 256 * MiB)
for start in range(start, start + 256 * MiB, MiB):
    ctypes.memset(start, 1, MiB)
""",
}
INNOCENT = {
    "a shared mapping that is hardly used": "shared = mmap.mmap(-1, 2**30); shared[0] = 1",
    "a deleted file that is hardly used": """
with deleted() as file:
    file.truncate(2**30)
    ctypes.memset(mapped(file.fileno(), 2**30), 1, 1)
""",
    "idle sockets": "pairs = [socket.socketpair() for _ in range(450)]",
    "sockets that are being closed": """
for _ in range(20):
    pairs = [socket.socketpair() for _ in range(250)]
    del pairs
""",
    "connections that wait with nothing sent": """
listener = socket.socket(socket.AF_UNIX)
listener.bind("socket"), listener.listen(1000)
clients = [socket.socket(socket.AF_UNIX) for _ in range(700)]
for client in clients:
    client.connect("socket")
""",
    "a pool of processes": """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(abs, range(10000))
""",
}
RUN_ALL = """
    results = {name: hutch.run(code, backend=backend, **limits) for name, code in hogs.items()}
    print(json.dumps({name: [r.status, *r.limits_hit, r.stderr] for name, r in results.items()}))
"""


def outcomes(call, hogs, seconds, **limits):
    whole = {name: f"{PRELUDE}{code}\ntime.sleep({seconds})" for name, code in hogs.items()}
    return call(RUN_ALL, hogs=whole, limits=limits)


@parametrize("native-ordinary", "landlock-ordinary", "bubblewrap-ordinary")
def test_memory_that_is_resident_in_no_process_counts(call):
    seen = outcomes(call, MEMORY_HOGS, 5, memory="64m")
    assert seen == dict.fromkeys(MEMORY_HOGS, ["memory_limit", "memory", ""])  # noqa: RUF024


@parametrize("native-ordinary")
def test_memory_in_the_sandboxs_own_namespaces_counts(call):
    seen = outcomes(call, NAMESPACED_MEMORY_HOGS, 5, memory="64m")
    assert seen == {name: ["memory_limit", "memory", ""] for name in NAMESPACED_MEMORY_HOGS}


@parametrize("landlock-ordinary", "landlock", "host")
def test_deleted_files_that_are_not_open_count(call):
    seen = outcomes(call, DISK_HOGS, 5, disk="32m", memory="1g")
    assert seen == {name: ["disk_limit", "disk", ""] for name in DISK_HOGS}


@parametrize("native-ordinary", "landlock-ordinary")
def test_ordinary_programs_are_not_charged_for_what_they_could_hold(call):
    seen = outcomes(call, INNOCENT, 0.3, memory="64m", disk="32m")
    assert seen == {name: ["ok", ""] for name in INNOCENT}


@parametrize("native-ordinary", "landlock-ordinary")
@pytest.mark.parametrize(
    "attempt",
    [
        "hutch.run(code, backend=backend, memory='64m')",
        "hutch.run(code, backend=backend, memory='64m', warm=False)",
        "hutch.Sandbox(backend=backend, memory='64m').interpreter().run(code)",
    ],
    ids=["run", "cold", "cell"],
)
def test_a_peak_of_memory_between_two_polls_is_never_ok(call, attempt):
    program = f"""
        results = [{attempt} for _ in range(12)]
        print(json.dumps([[each.status, each.exit_code, *each.limits_hit] for each in results]))
    """
    seen = call(program, code="len(b'x' * (74 << 20))")
    assert seen == [["memory_limit", 137, "memory"]] * 12


@parametrize("native-ordinary", "landlock-ordinary")
def test_a_large_mapped_file_is_no_peak_of_memory(call):
    program = """
        import tempfile
        with tempfile.NamedTemporaryFile() as file:
            file.write(b"x" * 2**27)
            code = f"import mmap; f = open({file.name!r}); "
            code += "mmap.mmap(f.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)"
            options = {"backend": backend, "memory": "64m", "read": file.name}
            print(json.dumps([hutch.run(code, **options).status for _ in range(5)]))
    """
    assert call(program) == ["ok"] * 5


@parametrize("native-ordinary")
def test_a_file_that_was_once_mapped_does_not_make_later_use_a_peak(call):
    program = """
        import mmap, tempfile
        code = "import mmap, sys; file = open(sys.argv[1])\\n"
        code += f"mmap.mmap(file.fileno(), 0, {mmap.MAP_SHARED | mmap.MAP_POPULATE}, 1)\\n"
        code += "kept = b'x' * (40 << 20)\\nfor _ in range(100): b'y' * (9 << 20)"
        with tempfile.NamedTemporaryFile() as file:
            file.write(b"x" * 2**27)
            options = {"backend": backend, "memory": "72m", "read": file.name, "args": [file.name]}
            print(json.dumps([hutch.run(code, **options).status for _ in range(5)]))
    """
    assert call(program) == ["ok"] * 5


@parametrize("landlock-ordinary")
def test_what_goes_to_a_host_folder_is_not_charged_to_new_locks(call):
    program = """
        import tempfile
        code = "import multiprocessing, sys; locks = []\\nfor n in range(30):\\n"
        code += "    locks.append(multiprocessing.Lock())\\n"
        code += "    open(f'{sys.argv[1]}/{n}', 'wb').write(bytes(10 << 20))"
        with tempfile.TemporaryDirectory() as out:
            print(json.dumps(hutch.run(code, backend=backend, write=out, args=[out]).status))
    """
    assert call(program) == "ok"


@parametrize("native-ordinary")
def test_running_is_not_hitting_a_limit_of_one_process(call):
    program = """
        result = hutch.run("import time; time.sleep(0.1)", backend=backend, processes=1)
        print(json.dumps([result.status, *result.limits_hit]))
    """
    assert call(program) == ["ok"]


@parametrize("native", "landlock-ordinary")
@pytest.mark.parametrize("clear", ["box.files.remove('big')", "box.exec('rm big')"])
def test_the_limit_holds_again_once_a_disk_is_back_under_it(call, clear):
    program = f"""
        options = dict(backend=backend, workspace="cleared-" + backend)
        hutch.run("open('big', 'w').write('x' * 2**24)", **options).check()
        with hutch.Sandbox(disk="4m", **options) as box:
            bystander = box.spawn("cat")
            results = [box.exec("exit 1")]
            {clear}
            results.append(box.exec("head -c 12M /dev/zero > big"))
        hutch.workspaces.remove(options["workspace"], backend=backend)
        print(json.dumps([[each.status, *each.limits_hit] for each in results]))
    """
    assert call(program) == [["error"], ["disk_limit", "disk"]]


@parametrize("landlock-ordinary", "landlock", "host", "wasm")
def test_a_disk_that_is_over_its_limit_at_exit_is_never_ok(call):
    program = """
        code = "for name in 'ab': open(name, 'wb').write(b'x' * 600_000)"
        results = [hutch.run(code, backend=backend, disk="1m") for _ in range(8)]
        if backend != "wasm":
            results.append(hutch.Sandbox(backend=backend, disk="1m").interpreter().run(code))
            with hutch.Sandbox(backend=backend, disk="1m") as box:
                results.append(box.shell().run("head -c 1200000 /dev/zero > a"))
        print(json.dumps([[each.status, each.exit_code, *each.limits_hit] for each in results]))
    """
    seen = call(program)
    assert seen == [["disk_limit", 137, "disk"]] * len(seen)


@parametrize("native", "native-ordinary", "landlock-ordinary")
def test_a_file_can_be_rewritten_in_a_workspace_that_is_over_its_limit(call):
    program = """
        options = {"backend": backend, "workspace": "over-" + backend}
        hutch.run("open('a', 'w').write('x' * 2**23); open('b', 'w').write('one')", **options)
        rewrite = "import time; s = open({0!r}).read(); f = open({0!r}, 'w'); time.sleep(0.2); "
        with hutch.Sandbox(disk="4m", **options) as box:
            results = [
                box.run(rewrite.format("b") + "f.write(s + ' two')"),
                box.run(rewrite.format("a") + "f.write(s.upper())"),
                box.interpreter().run(rewrite.format("b") + "f.write(s + ' three'); f.close()"),
                box.shell().run("tr a-z A-Z < b > c; mv c b"),
            ]
            seen = [[each.status for each in results], box.files.read_text("b")]
            seen.append(box.files.read_text("a") == "X" * 2**23)
            box.files.write("a", "")
            seen.append(box.exec("head -c 1M /dev/zero > a").status)
        hutch.workspaces.remove(options["workspace"], backend=backend)
        print(json.dumps(seen))
    """
    assert call(program) == [["ok"] * 4, "ONE TWO THREE", True, "ok"]


@parametrize("landlock-ordinary")
def test_commands_cannot_grow_a_disk_that_is_over_its_limit_for_ever(call):
    program = """
        with hutch.Sandbox(backend=backend, disk="1m") as box:
            for number in range(400):
                if "files.remove" in (last := box.exec(f"head -c 8M /dev/zero > {number}")).stderr:
                    break
            seen = [last.status, box.usage().disk < 82 * 2**20]
            for entry in box.files.list():
                box.files.remove(entry.path)
            print(json.dumps([*seen, box.exec("echo hi > a").status]))
    """
    assert call(program) == ["disk_limit", True, "ok"]


@pytest.mark.usefixtures("any_depth")
@parametrize("native", "landlock-ordinary", "wasm")
def test_deep_folders_count_for_their_size_and_can_be_removed(call):
    program = """
        nest = "import os\\nfor _ in range(300): os.mkdir('d'); os.chdir('d')\\n"
        if backend != "wasm":
            nest += "for _ in range(900): os.mkdir('d'); os.chdir('d')\\nos.chmod('..', 0)"
        with hutch.Sandbox(backend=backend, disk="300m") as box:
            seen = [box.run(nest).status, box.usage().disk < 20 * 2**20]
            seen.append(box.run("open('a', 'w').write('x')").status)
            box.files.remove("d", recursive=True)
            print(json.dumps([*seen, [entry.path for entry in box.files.list()]]))
    """
    assert call(program) == ["ok", True, "ok", ["a"]]


@parametrize("landlock-ordinary", "landlock")
def test_many_small_writes_and_short_commands_stop_at_the_limit(call):
    program = """
        import contextlib
        MiB, files = 2**20, {f"old/{number}": "" for number in range(2000)}
        with hutch.Sandbox(backend=backend, disk="64m", files=files) as box:
            with contextlib.suppress(OSError):
                for number in range(400):
                    box.files.write(f"new/{number}", bytes(MiB // 4))
            seen = [63 * MiB < box.usage().disk <= 64 * MiB]
            box.files.remove("new", recursive=True)
            for number in range(200):
                if (last := box.exec(f"head -c 1M /dev/zero > {number}")).limits_hit:
                    break
            print(json.dumps([*seen, *last.limits_hit]))
    """
    assert call(program) == [True, "disk"]
