import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support_users
from support_needs import require_backend

from hutch._launch.cgroups import systemd
from hutch._launch.cgroups.cgroup_tree import CgroupTree, may_need_scope
from hutch._launch.cgroups.membership import NoCgroupError, limits_in
from hutch._launch.cgroups.systemd import scope_command
from hutch._model.errors import BackendError
from hutch._os.locked_dirs import remove_cgroups
from hutch.testing._expect import eventually

SETTING = os.environ.get("HUTCH_VM_SETTING")  # from tests/vm/run
UNIFIED = os.path.exists("/sys/fs/cgroup/cgroup.controllers")

TRY_TO_CLAIM = """
try:
    CgroupTree.acquire()
except NoCgroupError as error:
    print(error)
"""

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def acquire():
    trees = []

    def acquire():
        try:
            trees.append(CgroupTree.acquire())
        except NoCgroupError:
            return None
        return trees[-1]

    yield acquire
    for tree in reversed(trees):
        assert all(map(remove_cgroups, tree.paths))
        for lock in tree.locks:
            os.close(lock)


@pytest.fixture
def tree(acquire):
    return acquire() or pytest.skip("no cgroup is writable here")


@pytest.fixture
def scope():
    if not may_need_scope():
        pytest.skip("this is not cgroup v2 under systemd")
    try:
        return scope_command([])
    except NoCgroupError as error:
        pytest.skip(str(error))


def python(code, *prefix):
    code = f"import os; from hutch._launch.cgroups.cgroup_tree import *\n{code}"
    command = [*prefix, sys.executable, "-c", code]
    return subprocess.check_output(command, text=True).strip()


def in_own_mounts(script):
    """A command prefix that first runs `script` in a private mount namespace."""
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    return ["unshare", "--mount", "sh", "-ec", script + '\nexec "$@"', "sh"]


def mount_points():
    listing = ["findmnt", "--list", "--noheadings", "-o", "TARGET", "-t", "cgroup,cgroup2"]
    return subprocess.check_output(listing, text=True).split()


def cgroup_path(folder):
    (point,) = (point for point in mount_points() if folder.startswith(point + "/"))
    return folder.removeprefix(point)


@pytest.mark.skipif(not SETTING, reason="only tests/vm/run knows what to expect")
def test_each_setting_offers_the_expected_way_to_cgroups(acquire):
    tree = acquire()
    if not UNIFIED:
        assert (tree.version, tree.limits_cpu, may_need_scope()) == (1, True, False)
    elif SETTING == "delegated":
        assert (tree.version, tree.limits_cpu) == (2, True)
    else:
        assert tree is None
        assert ("--user" in scope_command([])) == (SETTING == "user")


def test_claim_does_not_move_the_caller(acquire):
    before = Path("/proc/self/cgroup").read_text()
    if acquire() is None:
        pytest.skip("no cgroup is writable here")
    assert Path("/proc/self/cgroup").read_text() == before


def test_on_v1_the_tree_lies_below_the_callers_own_cgroups():
    code = """
from hutch._launch.cgroups.cgroup_tree import CgroupTree
print(*CgroupTree.acquire().paths)"""
    with support_users.ordinary() as user, support_users.delegated(user) as caller:
        acquired = caller.run("-c", code).stdout.split()
    assert {Path(path).parent for path in acquired} == set(caller.cgroups)


def test_acquiring_sweeps_a_dead_owners_cgroups_and_keeps_a_live_ones(tree, acquire):
    left = python(
        "tree = CgroupTree.acquire()\n"
        "tree.create(memory=None, cpus=1, processes=None, nested=True).child()\n"
        "print(*tree.paths)"
    ).split()
    assert left
    acquire()
    # Another test's acquire may have got there first, and still be at it.
    eventually(lambda: not any(map(os.path.exists, left)), "they are still there")
    assert all(map(os.path.exists, tree.paths))


def test_swap_is_off(tree):
    tree.create(memory=1 << 26, cpus=None, processes=None, nested=False)

    def values(pattern):
        return [int(file.read_text()) for top in tree.paths for file in Path(top).glob(pattern)]

    if tree.version == 1:
        assert values("*/memory.swappiness") == [0]
        assert values("*/memory.memsw.limit_in_bytes") in ([1 << 26], [])
    elif list(Path(tree.paths[0]).glob("memory.swap.*")):
        assert values("memory.swap.max") == [0]
    else:
        pytest.skip("this kernel does not account for swap")


@needs_root
def test_read_only_mounts_give_no_tree(tree, monkeypatch):
    monkeypatch.delenv("HUTCH_CGROUP", raising=False)
    script = "\n".join(f"mount -o remount,bind,ro {point}" for point in mount_points())
    assert "mount the cgroup file system writable" in python(TRY_TO_CLAIM, *in_own_mounts(script))


@needs_root
@pytest.mark.skipif(UNIFIED, reason="needs cgroup v1")
def test_one_unusable_hierarchy_leaves_nothing_in_the_others(tree):
    code = f"""
made, mkdir = [], os.mkdir
os.mkdir = lambda path, mode: (mkdir(path, mode), made.append(path))
{TRY_TO_CLAIM}
print(len(set(map(os.path.dirname, made))), any(map(os.path.exists, made)))"""
    prefix = in_own_mounts("mount -o remount,bind,ro /sys/fs/cgroup/memory")
    assert python(code, *prefix).endswith("writable\n1 False")


@needs_root
@pytest.mark.skipif(UNIFIED, reason="needs cgroup v1")
def test_mount_of_part_of_a_hierarchy_serves_only_callers_within_it(tree, tmp_path):
    (part,) = (path for path in tree.paths if "/memory/" in path)
    point = tmp_path / "with space"
    point.mkdir()
    script = f"mount --bind {part} '{point}'; mount -t tmpfs none /sys/fs/cgroup/memory"
    assert python(TRY_TO_CLAIM, *in_own_mounts(script))
    prefix = in_own_mounts(f"echo 0 >{part}/cgroup.procs; {script}")
    code = """
from hutch._os.locked_dirs import remove_cgroups
print(*(path for path in CgroupTree.acquire().paths if remove_cgroups(path)))"""
    assert f"{point}/hutch-" in python(code, *prefix)


@pytest.mark.parametrize("spelling", [str, cgroup_path], ids=["folder", "cgroup path"])
def test_hutch_cgroup_names_where_the_tree_goes(tree, acquire, monkeypatch, spelling):
    if tree.version == 1 and not SETTING:
        pytest.skip("on cgroup v1 this takes the same path in every hierarchy")
    places = [tree.paths[0]]
    if tree.version == 1:
        places = [f"/sys/fs/cgroup/{name}/named" for name in ("pids", "memory", "cpu,cpuacct")]
        for place in places:
            os.makedirs(place, exist_ok=True)
    monkeypatch.setenv("HUTCH_CGROUP", spelling(places[0]))
    assert [os.path.dirname(path) for path in acquire().paths] == places


def test_missing_hutch_cgroup_is_an_error(tree, monkeypatch):
    monkeypatch.setenv("HUTCH_CGROUP", tree.paths[0] + "/missing")
    with pytest.raises(BackendError, match=r"HUTCH_CGROUP=.*missing does not exist; create it"):
        CgroupTree.acquire()


@pytest.mark.skipif(SETTING != "delegated", reason="needs the delegated setting of tests/vm/run")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("{delegated}/caller", "holds processes"),
        ("/system.slice", "write access to /sys/fs/cgroup/system.slice/cgroup.procs"),
        ("{acquired}/bare/below", "has no memory controller"),
    ],
)
def test_unusable_hutch_cgroup_says_why(tree, monkeypatch, name, cause):
    os.makedirs(tree.paths[0] + "/bare/below")
    name = name.format(delegated=os.environ["HUTCH_CGROUP"], acquired=tree.paths[0])
    monkeypatch.setenv("HUTCH_CGROUP", name)
    with pytest.raises(BackendError, match=cause):
        CgroupTree.acquire()
    assert not list(Path(name).glob("hutch-*"))


@pytest.mark.skipif(SETTING != "user", reason="needs the user setting of tests/vm/run")
def test_writable_cgroup_that_a_session_cannot_move_into_is_an_error(monkeypatch):
    monkeypatch.setenv("HUTCH_CGROUP", "/user.slice/user-1000.slice/user@1000.service")
    with pytest.raises(BackendError, match=r"write access to .*user-1000\.slice/cgroup\.procs"):
        CgroupTree.acquire()


@pytest.mark.skipif(SETTING != "root" or not UNIFIED, reason="needs the root setting on v2")
def test_caller_in_the_root_cgroup_needs_no_scope():
    prefix = ["sh", "-ec", 'echo 0 >/sys/fs/cgroup/cgroup.procs; exec "$@"', "sh"]
    path = python("print(*CgroupTree.acquire().paths)", *prefix)
    assert os.path.dirname(path) == "/sys/fs/cgroup"
    assert remove_cgroups(path)


def test_scope_passes_arguments_on_untouched(scope):
    words = "${XDG_RUNTIME_DIR} $$ %n"
    done = subprocess.run(scope_command(["/bin/echo", words]), env={}, capture_output=True)
    assert (done.stdout, done.stderr) == (words.encode() + b"\n", b"")


@pytest.mark.parametrize(("version", "has_option"), [(253, False), (254, True)])
def test_only_a_systemd_that_can_expand_is_told_not_to(scope, monkeypatch, version, has_option):
    monkeypatch.setattr(systemd, "_version", lambda: version)
    assert ("--expand-environment=no" in scope_command(["$HOME"])) == has_option


def test_scope_is_reached_without_the_sessions_variables(scope, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    cgroup = subprocess.check_output(scope_command(["/bin/cat", "/proc/self/cgroup"]), env={})
    assert b"/run-" in cgroup


def test_scope_gives_a_tree_beside_its_helper(scope):
    command = [*scope, "/bin/sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as helper:
        helper.stdout.readline()
        try:
            tree = CgroupTree.in_scope(helper.pid)
        except NoCgroupError as error:
            (pytest.fail if SETTING else pytest.skip)(str(error))
        os.close(*tree.locks)
        assert int((Path(*tree.paths).parent / "helper/cgroup.procs").read_text()) == helper.pid


def test_process_that_shares_its_cgroup_is_not_moved():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        with pytest.raises(NoCgroupError):
            CgroupTree.in_scope(process.pid)
        cgroups = Path(f"/proc/{process.pid}/cgroup").read_text()
    assert cgroups == Path("/proc/self/cgroup").read_text()


@pytest.mark.parametrize(
    ("name", "unlimited", "limited"),
    [
        ("memory.max", "max", "1048576"),
        ("memory.high", "max", "1048576"),
        ("memory.swap.max", "max", "0"),
        ("cpu.max", "max 100000", "50000 100000"),
        ("cpu.uclamp.max", "max", "12.50"),
        ("cpuset.cpus", "", "0-1,4"),
        ("io.max", "", "8:0 rbps=max wbps=1024 riops=max wiops=max"),
        ("hugetlb.2MB.max", "9223372036854771712", "0"),
        ("misc.max", "sev max\nsev_es max", "sev max\nsev_es 2"),
        ("rdma.max", "mlx4_0 hca_handle=max hca_object=max", "mlx4_0 hca_handle=2 hca_object=max"),
    ],
)
def test_each_controllers_limit_is_told_from_its_word_for_none(tmp_path, name, unlimited, limited):
    (tmp_path / "memory.current").write_text("4096\n")
    (tmp_path / "child.max").mkdir()
    (tmp_path / name).write_text(unlimited + "\n")
    assert limits_in(str(tmp_path)) == {}
    (tmp_path / name).write_text(limited + "\n")
    assert list(limits_in(str(tmp_path))) == [name]


@pytest.mark.parametrize("backend", ["native", "landlock", "host"])
def test_a_user_with_no_cgroup_is_told_why_a_watchdog_serves(ordinary_user, backend):
    require_backend(backend)
    done = ordinary_user.run("-m", "hutch", "run", "--backend", backend, "--cpus", "1", "-c", "")
    assert re.search(r"A watchdog holds memory .* because .*; \w", " ".join(done.stderr.split()))
