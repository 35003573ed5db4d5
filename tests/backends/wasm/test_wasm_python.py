"""CPython on the wasm backend: ordinary programs, and hogs."""

import socket

import pytest

import hutch

pytestmark = [pytest.mark.usefixtures("wasm"), pytest.mark.timeout(900)]  # the first one builds it


def run(code, **options):
    return hutch.run(code, backend="wasm", **options)


PROGRAMS = {
    "is WebAssembly": ("import sys; print(sys.platform, __name__)", "wasi __main__"),
    "knows its file": ("print(open(__file__).read()[:5], __file__)", "print /workspace/main.py"),
    "pickles its classes": (
        "import dataclasses, pickle\n@dataclasses.dataclass\nclass P: x: int\n"
        "print(pickle.loads(pickle.dumps(P(1))))",
        "P(x=1)",
    ),
    "has submodules and codecs": (
        "import xml.etree.ElementTree as T, email.mime.text, urllib.parse, datetime as d\n"
        "print(T.fromstring('<a>é</a>').text.encode('cp1252'), d.datetime.strptime('2020', '%Y'))",
        "b'\\xe9' 2020-01-01 00:00:00",
    ),
    "has numbers and hashes": (
        "import decimal, hashlib, zlib\n"
        "print(decimal.Decimal(1) / 4, hashlib.sha256().hexdigest()[:4], zlib.crc32(b'a'))",
        "0.25 e3b0 3904355907",
    ),
    "has temporary files": (
        "import tempfile, pathlib\nwith tempfile.TemporaryDirectory() as d:\n"
        "    print(pathlib.Path(d, 'a').write_text('abc'), d[:5], pathlib.Path.home())",
        "3 /tmp/ /home/sandbox",
    ),
    "runs asyncio": (
        "import asyncio\nasync def late(n): await asyncio.sleep(n / 50); print(n, end=' ')\n"
        "async def main():\n    await asyncio.gather(late(100), late(1))\n"
        "    try: await asyncio.wait_for(late(999), 0.01)\n"
        "    except TimeoutError: print(await asyncio.to_thread(abs, -3))\nasyncio.run(main())",
        "1 100 3",
    ),
    "runs unittest": (
        "import sys, unittest\nclass T(unittest.TestCase):\n    def test(self): print('ran')\n"
        "unittest.main()",
        "ran",
    ),
    "recurses deeply": (
        "import functools, sys; sys.setrecursionlimit(10**6)\n"
        "def plain(n): return n and 1 + plain(n - 1)\n"
        "@functools.cache\ndef cached(n): return n and 1 + cached(n - 1)\n"
        "print(plain(100_000), cached(2000))",
        "100000 2000",
    ),
    "survives endless recursion": (
        "import json\ndef f(): f()\nfor g in (f, lambda: json.loads('[' * 10**6)):\n"
        "    try: g()\n    except RecursionError: print('caught', end=' ')",
        "caught caught",
    ),
    "writes long texts whole": (
        "import os, sys; text = 'x' * 10**5\nprint(text); sys.stdout.flush()\n"
        "print(os.write(2, text.encode()), open('a', 'wb', 0).write(text.encode()))",
        "x" * 10**5 + "\n100000 100000",
    ),
    "has the usual devices": (
        "import os; print(1, file=open(os.devnull, 'w'))\n"
        "with open('/dev/stdout', 'w') as f: f.write(repr(open('/dev/stdin').read()))\nprint(2)",
        "''2",
    ),
    "reads back what it wrote": (
        "f = open('a', 'w+'); f.read(); f.write('x'); f.seek(0); print(f.read())",
        "x",
    ),
    "has sqlite": (
        "import sqlite3; sqlite3.connect('a').executescript('create table t as select 42')\n"
        "print(sqlite3.connect('a').execute('select * from t').fetchall())",
        "[(42,)]",
    ),
    "has clocks that start with it": (
        "import logging, time; age = logging.makeLogRecord({}).relativeCreated / 1000\n"
        "print(0 <= age <= time.process_time() + 0.01, time.process_time() <= time.monotonic())",
        "True True",
    ),
    "flushes its log": (
        "import logging.handlers, sys; shown = logging.StreamHandler(sys.stdout)\n"
        "logging.root.addHandler(logging.handlers.MemoryHandler(9, target=shown))\n"
        "logging.warning('held')",
        "held",
    ),
    "frees a long chain": ("a = []\nfor _ in range(10**5): a = [a]\ndel a; print(1)", "1"),
    "runs exit handlers and finalisers": (
        "import atexit; atexit.register(print, 1, end=' ')\n"
        "class A:\n    def __del__(self): print(2)\na = A()",
        "1 2",
    ),
}


@pytest.mark.parametrize(("code", "output"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_program(code, output):
    assert run(code).check().stdout.strip() == output


@pytest.mark.parametrize(
    ("code", "exit_code", "stderr"),
    [
        ("exit()", 0, ""),
        ("raise SystemExit(200)", 200, ""),
        ("import sys; sys.exit(-1)", 255, ""),
        ("import sys; sys.exit('why')", 1, "why\n"),
        ("import os; os._exit(137)", 137, ""),
        ("def f(:", 1, "SyntaxError"),
        ("raise MemoryError", 1, "MemoryError"),
        ("input()", 1, "EOFError"),
        ("import numpy", 1, "No module named 'numpy'"),
    ],
)
def test_how_a_program_ends(code, exit_code, stderr):
    result = run(code)
    assert (result.exit_code, result.status) == (exit_code, "error" if exit_code else "ok")
    assert stderr in result.stderr


def test_a_traceback_shows_the_codes_lines():
    result = run("import helper\nhelper.f()", files={"helper.py": "def f():\n    open('missing')"})
    assert result.stderr.count('File "/workspace/') == result.stderr.count("File ") == 2
    assert "open('missing')" in result.stderr


def test_output_can_be_unbuffered():
    code = "import os; print('x' * 10**5); os._exit(0)"
    assert len(run(code, env={"PYTHONUNBUFFERED": "1"}).stdout) == 10**5 + 1


def test_the_workspace_comes_before_the_library():
    files = {"statistics.py": "X = 1", "email/__init__.py": "X = 2", "json/data": "", "os.py": ""}
    code = "import statistics, email, json, os; print(statistics.X, email.X, json.dumps(os.sep))"
    assert run(code, files=files).stdout == '1 2 "/"\n'


def test_a_file_that_is_left_open_is_written():
    assert run("f = open('a', 'w'); f.write('x'); f.me = f", collect="a").files == {"a": b"x"}


def test_each_run_is_fresh_and_has_randomness_of_its_own():
    code = """
import builtins, os, random, uuid
print(hasattr(builtins, "left"), os.environ.get("A"), random.random(), uuid.uuid4())
builtins.left = os.environ["A"] = "1"
"""
    first, second = run(code, env={"A": "0"}).stdout.split(), run(code).stdout.split()
    assert (first[:2], second[:2]) == (["False", "0"], ["False", "None"])
    assert first[2] != second[2] and first[3] != second[3]


def test_input_is_read_as_it_comes():
    import queue

    answers = queue.Queue()
    answers.put("1\n")
    code = "print(int(input()) + 1, flush=True); print(int(input()) + 1)"
    result = run(code, stdin=(answers.get(timeout=60) for _ in "ab"), on_stdout=answers.put)
    assert result.stdout == "2\n3\n"


def test_host_functions_are_called_from_runs_and_sandboxes():
    functions = hutch.HostFunctions({"repeat": lambda text, n: text * n}, max_size=2**20)
    code = "from host import repeat; print(len(repeat('é' * 50_000, n=2)), repeat('a', 1))"
    assert run(code, functions=functions).stdout == "100000 a\n"
    with hutch.Sandbox(backend="wasm", functions=functions) as box:
        assert box.run(code).stdout == "100000 a\n"
        assert "send less" in box.run("import host; host.repeat('x' * 2**20, 0)").stderr
    assert "No module named 'host'" in run("import host").stderr


@pytest.mark.parametrize(
    "hog",
    [
        "held = bytearray(2**29)",
        "held = [bytes(range(200)) * 5000 for _ in range(500)]",
        "held = {}\nfor n in range(10**7): held[n] = str(n)",
        "held = None\nfor n in range(10**7): held = (held, n)",
    ],
)
def test_a_memory_hog_is_stopped(hog):
    result = run(f"print('so far', flush=True)\n{hog}", memory="16m")
    assert (result.status, result.stdout) == ("memory_limit", "so far\n")


def test_the_memory_limit_is_what_the_code_gets():
    result = run("held = b'x' * 28 * 2**20", memory="32m")
    assert result.ok and 28 * 2**20 < result.usage.peak_memory < 40 * 2**20
    assert run("held = b'x' * 36 * 2**20", memory="32m").status == "memory_limit"


def test_a_full_disk_is_reported_and_can_be_cleared():
    fill = "import time\nfor n in range(64): open(f'{}{{n}}', 'wb').write(bytes(2**20))\n"
    with hutch.Sandbox(backend="wasm", disk="8m") as box:
        for folder in ("/workspace/", "/tmp/"):
            assert box.run(fill.format(folder) + "time.sleep(20)").status == "disk_limit"
            with pytest.raises(OSError, match="No space"):
                box.files.write("more", "x")
            before = box.usage().disk
            assert box.run("open('more', 'wb').write(bytes(2**19))").status == "disk_limit"
            clear = f"import glob, os; list(map(os.remove, glob.glob('{folder}[0-9m]*')))"
            box.run(clear).check()
            assert box.usage().disk < 2**20 < before
        assert box.run("open('one', 'wb').write(bytes(2**24))").status == "disk_limit"
        assert box.files.stat("one").size <= 2**23


def test_overshoots_of_the_disk_limit_do_not_add_up():
    grow = "import os\nfor _ in range(50): os.mkdir(f'out/{os.urandom(8).hex()}')"
    with hutch.Sandbox(backend="wasm", disk="1m", directories=["out"]) as box:
        assert any("files.remove" in (last := box.run(grow)).stderr for _ in range(200))
        assert (last.status, box.usage().disk < 3 * 2**20) == ("disk_limit", True)
        box.files.remove("out", recursive=True)
        assert box.run("print(1)").stdout == "1\n"


def test_there_is_no_network():
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        code = f"""
import socket
for attempt in (
    lambda: socket.socket().connect({tcp.getsockname()}),
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"hi", {udp.getsockname()}),
    lambda: socket.socket().bind(("127.0.0.1", 0)),
    lambda: socket.getaddrinfo("localhost", 1),
):
    try: attempt()
    except OSError: print("refused")
"""
        assert run(code).stdout == "refused\n" * 4
        for listener, take in ((tcp, tcp.accept), (udp, lambda: udp.recv(2))):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()
