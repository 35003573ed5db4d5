"""Short forms of the soak and the faults. An enclosure ends its process's children, so each has
a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import hutch

STRESS = Path(__file__).parents[2] / "stress"
DOCKER, WASM = (pytest.param(name, marks=pytest.mark.slow) for name in ("docker", "wasm"))


def has_all_of_roots_rights():
    """In a container, root has not."""
    probe = subprocess.run("unshare --mount true", shell=True, capture_output=True)
    return sys.platform == "linux" and os.geteuid() == 0 and probe.returncode == 0


pytestmark = [
    pytest.mark.skipif(not has_all_of_roots_rights(), reason="takes root, with CAP_SYS_ADMIN"),
    pytest.mark.timeout(600),
]


def python(*words):
    done = subprocess.run([sys.executable, *words], cwd=STRESS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def docker():
    if subprocess.run([STRESS.parent / "tests/backends/docker/build-images", "python"]).returncode:
        pytest.skip("the test image cannot be built")


@pytest.fixture(params=["native", "landlock"])
def backend(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.mark.parametrize("backend", ["native", "landlock", DOCKER], indirect=True)
def test_a_short_soak_meets_each_limit_and_nothing_grows(backend):
    report = python("soak.py", backend, "--runs=20", "--sandboxes=2", "--each=10", "--rounds=2")
    for status in ("timeout", "memory_limit", "process_limit", "disk_limit", "cancelled"):
        assert status in report


@pytest.mark.parametrize("backend", ["native", "landlock", WASM, DOCKER], indirect=True)
def test_hutch_recovers_from_each_fault(backend):
    assert "passed" in python("faults.py", backend, "--times=1")


LEAKY = """
import os, tempfile, threading, time
from enclosure import Enclosure, Failure, _own_cgroups

def leak(backend):
    global kept
    kept = [open(os.devnull), b"x" * 2**23, tempfile.mkstemp()]
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    os.system("setsid unshare --mount sleep 600 &")
    for cgroup in _own_cgroups():
        os.mkdir(f"{cgroup}/leak")

with Enclosure("native", patience=0) as enclosure:
    enclosure.start_caller()
    before = enclosure.census()
    enclosure.call(leak)
    try:
        enclosure.expect_at_most(before)
    except Failure as failure:
        print(failure, "" if enclosure.cgroups else "(no cgroups to leak)")
"""


def test_the_census_finds_each_kind_of_leak(native):
    report = python("-c", LEAKY)
    for kind in ("processes", "threads", "descriptors", "mounts", "cgroups", "files", "caller KiB"):
        assert kind in report


ON_A_FULL_DISK = """
import sys, hutch
from enclosure import Enclosure

def start(backend):
    global box
    box = hutch.Sandbox(backend=backend, workspace="kept", files={"hog.py": "print('x' * 99999)"})
    box.start()

def attempt(backend):
    for call in (
        lambda: box.run("print(1)"),
        lambda: box.exec("python hog.py > file"),
        lambda: box.files.write("file", "x" * 99999),
        lambda: hutch.run("", backend=backend, workspace="new"),
    ):
        try:
            print(call(), flush=True)
        except (hutch.BackendError, OSError) as error:
            print(error, flush=True)

with Enclosure(sys.argv[1], small_disk=True) as enclosure:
    enclosure.start_caller()
    enclosure.call(start)
    enclosure.call_on_full_disk(attempt, size=2**16)
"""


def test_a_full_disk_on_the_host_is_not_blamed_on_the_code(backend):
    *commands, writing, opening = python("-c", ON_A_FULL_DISK, backend).splitlines()
    assert ["run out of disk space" in line for line in commands] == [True] * 2
    assert "No space left" in writing
    assert "free some space" in opening


WASM_ON_A_FULL_DISK = """
import hutch
from enclosure import Enclosure

def attempt(backend):
    code = "require('fs').writeFileSync('a', 'x'.repeat(2**20))"
    try:
        print(hutch.run(code, "node", backend=backend).status, flush=True)
    except hutch.BackendError as error:
        print(str(error).rpartition("; ")[2][:15], flush=True)

with Enclosure("wasm", small_disk=True) as enclosure:
    enclosure.start_caller()
    enclosure.call(attempt)
    for spared in (0, 2):  # no room for the script, and then none for what it writes
        enclosure.call_on_full_disk(attempt, size=2**16, spared=spared)
"""


def test_a_full_disk_on_the_host_is_not_blamed_on_webassembly(wasm):
    assert python("-c", WASM_ON_A_FULL_DISK).splitlines() == ["ok", *["free some space"] * 2]


FURNISHING_ON_A_FULL_DISK = """
import sys, hutch
from enclosure import Enclosure

def start(backend, folder):
    with hutch.Sandbox(backend=backend, files={"kept": "x"}) as box:
        box.snapshot(folder / "state.tar")

def attempt(backend, folder):
    for options in (
        {"snapshot": folder / "state.tar"},
        {"files": {"small": "x"}},
        {"files": {"large": "x" * 2**22}},
        {"files": {"over the limit": "x" * 2**22}, "disk": "1m"},
    ):
        try:
            hutch.Sandbox(backend=backend, **options).start()
        except hutch.HutchError as error:
            print(type(error).__name__, str(error).rpartition("; ")[2][:15], flush=True)

with Enclosure(sys.argv[1], small_disk=True) as enclosure:
    enclosure.start_caller()
    enclosure.call(start, enclosure.folder)
    enclosure.call_on_full_disk(attempt, enclosure.folder, size=2**20)
"""


@pytest.mark.parametrize("backend", ["landlock", "wasm"], indirect=True)
def test_a_full_disk_on_the_host_is_not_blamed_on_the_limit(backend):
    said = python("-c", FURNISHING_ON_A_FULL_DISK, backend).splitlines()
    assert said == ["BackendError free some space"] * 3 + ["PolicyError raise disk="]


SEEDING_A_FULL_PROJECT = """
import hutch
from enclosure import Enclosure

with Enclosure("native", small_disk=True) as enclosure:
    try:
        hutch.Sandbox(project=enclosure.tmp, files={"large": bytes(33 * 2**20)}).start()
    except hutch.BackendError as error:
        print(error)
"""


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_a_full_disk_under_the_project_is_not_blamed_on_the_limit(backend):
    assert python("-c", SEEDING_A_FULL_PROJECT).endswith("or the project\n")


WITH_THE_BROKER_KILLED = """
import sys, hutch, psutil
from enclosure import Enclosure

def kill_broker(backend):
    sleeper = hutch.Sandbox(backend=backend, disk="300m").spawn("sleep 600")
    (broker,) = psutil.Process().children()
    broker.kill()
    try:
        sleeper.wait()
    except hutch.BackendError as error:
        print(error, flush=True)

with Enclosure(sys.argv[1]) as enclosure:
    enclosure.start_caller()
    enclosure.call(kill_broker)
    enclosure.expect_at_most({"processes": 1, "cgroups": 0, "temporary files": 0})
"""


def test_a_killed_broker_takes_its_sandboxes_along_and_leaves_nothing(backend):
    assert "ended from outside" in python("-c", WITH_THE_BROKER_KILLED, backend)


SHORT_OF_DESCRIPTORS = """
import os, resource
from hutch import BackendError, run

in_use = len(os.listdir("/proc/self/fd")) - 1
for left in range(128):
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + left, 4096))
    try:
        result = run("print(1)")
    except BackendError as error:
        assert "ulimit -n" in str(error), error
    else:
        print(left > 0, result.backend, "cpus" in result.enforced, result.stdout, end="")
        break
"""


def test_a_lack_of_descriptors_is_named_and_never_lowers_the_isolation(native):
    with_cgroups = "cpus" in hutch.run("", backend="native").enforced
    assert python("-c", SHORT_OF_DESCRIPTORS) == f"True native {with_cgroups} 1\n"
