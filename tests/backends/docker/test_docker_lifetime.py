"""Containers end with their owners, and the reason for an early end is told truly."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tarfile
from unittest import mock

import pytest
from support_docker import BUSYBOX, RUN, backend, containers, docker, eventually, inspect, opened

import hutch
from hutch._backends.docker import clients, endpoint, labels
from hutch._runtime.sync_bridge import wait_for

pytestmark = pytest.mark.usefixtures("engine")

OPEN = f"""
import hutch, os, sys, time
labels = {{"test-run": {RUN!r}, "box": sys.argv[1]}}
options = dict(backend=hutch.Docker(pull="never", labels=labels), image={BUSYBOX!r})
"""


@contextlib.contextmanager
def owner(code):
    """A process that has opened a sandbox and printed a line, that line, and the container."""
    name = os.urandom(6).hex()
    command = [sys.executable, "-c", OPEN + code, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            line = process.stdout.readline()
            (container,) = containers(f"box={name}")
            yield process, line, container
        finally:
            process.kill()


def exists(container):
    return bool(docker("ps", "--all", "--quiet", "--filter", f"id={container}"))


def scratch_volumes(container):
    mounts = inspect(container)["Mounts"]
    return {each["Name"] for each in mounts if each["Type"] == "volume" and each["RW"]}


def volumes():
    return set(docker("volume", "ls", "--quiet").split())


def test_closing_removes_the_container_and_its_volumes():
    with opened(image=BUSYBOX, disk="300m") as (_, container):
        own = scratch_volumes(container)
        assert own and own <= volumes()
    assert not exists(container) and not own & volumes()


def test_a_killed_owner_leaves_nothing_though_its_forked_child_lives():
    code = """
box = hutch.Sandbox(disk="300m", **options)
box.spawn("sleep 600")
if not os.fork():
    print("forked", flush=True)
sys.stdin.read()
"""
    with owner(code) as (process, _, container):
        own = scratch_volumes(container)
        process.kill()
        eventually(lambda: not exists(container) and not own & volumes())


def test_forks_and_exits_are_quiet_and_harmless():
    code = """
box = hutch.Sandbox(**options)
box.start()
if not os.fork():
    print(hutch.run("echo child", "sh", **options).stdout, end="")
    sys.exit()
os.wait()
print(box.exec("echo parent").stdout, end="")
hutch.run("true", "sh", **options)
"""
    name = os.urandom(6).hex()
    strict = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]
    command = [sys.executable, *strict, "-c", OPEN + code, name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("child\nparent\n", "", 0)
    eventually(lambda: not containers(f"box={name}"))


def test_a_cancelled_creation_does_not_keep_its_name_taken():
    name = f"hutch-{os.urandom(6).hex()}"

    async def cancel_once_sent():
        engine = await clients.engine_at(endpoint.find(None))
        create = engine.api.containers.create

        async def create_and_cancel(*args, **options):
            made = await create(*args, **options)
            task.cancel()
            await asyncio.sleep(0)
            return made

        with mock.patch.object(engine.api.containers, "create", create_and_cancel):
            config = {"Image": BUSYBOX, "Cmd": ["true"], "Labels": {"box": name}}
            await asyncio.wait([task := asyncio.create_task(engine.create(config, name))])
        return task.cancelled()

    assert wait_for(cancel_once_sent())
    eventually(lambda: not containers(f"box={name}"))


def test_a_removal_that_had_no_descriptor_is_retried():
    code = """
import resource
from hutch._backends.docker import clients, endpoint
from hutch._runtime.sync_bridge import wait_for

engine = wait_for(clients.engine_at(endpoint.find(None)))
config = {"Image": options["image"], "Cmd": ["true"], "Labels": labels}
container = wait_for(engine.create(config))
usual = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
try:
    wait_for(engine.remove(container))
except hutch.BackendError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_NOFILE, usual)
input()
hutch.run("true", "sh", **options).check()
input()
"""
    with owner(code) as (process, line, container):
        assert b"Too many open files" in line
        process.stdin.write(b"\n")
        process.stdin.flush()
        eventually(lambda: not exists(container))
        assert process.poll() is None


def test_an_owner_that_could_not_read_its_own_start_time_is_not_taken_for_dead():
    with mock.patch.object(labels, "_start_time", return_value="unknown"):
        listed = {"Labels": labels.of_container("box"), "Names": ["/box"]}
    assert not labels.is_orphan(listed)


def test_a_start_sweeps_the_leftovers_of_dead_owners_and_nothing_else():
    code = "box = hutch.Sandbox(**options); box.start(); print(flush=True); sys.stdin.read()"
    with owner(code) as (dead, _, leftover), owner(code) as (_, _, alive):
        marks = inspect(leftover)["Config"]["Labels"]
        # As one made from a commit of a sandbox would have.
        inherited = [f"--label={name}={value}" for name, value in marks.items()]
        stranger = docker("create", *inherited, BUSYBOX, "true")
        try:
            docker("pause", leftover)  # so that it cannot end by itself
            dead.kill()
            dead.wait()
            hutch.run("true", "sh", backend=backend(image=BUSYBOX)).check()
            assert [exists(each) for each in (leftover, alive, stranger)] == [False, True, True]
        finally:
            docker("rm", stranger)


@pytest.mark.parametrize("how", ["kill", "stop", "rm --force", "signal"])
def test_an_end_from_outside_is_a_backend_error(how):
    with opened(image=BUSYBOX, memory="16m") as (box, container):
        # An earlier kill for memory must not take the blame.
        if how == "kill":
            assert box.exec("head -c 200m /dev/zero | tail -c 199m").status == "memory_limit"
        sleeper = box.spawn("sleep 600")
        if how == "signal":
            if os.geteuid() != 0:
                pytest.skip("only root can signal a container's process")
            os.kill(inspect(container)["State"]["Pid"], signal.SIGKILL)
        else:
            docker(*how.split(), container)
        with pytest.raises(hutch.BackendError, match="from outside"):
            sleeper.wait()


def test_running_out_of_memory_may_end_all_of_gvisor(gvisor):
    with opened({"runtime": "runsc"}, memory="32m") as (box, _):
        # In one call, which leaves the watchdog little time.
        hog = "import mmap, time; mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
        result = box.run(f"{hog}; time.sleep(20)")
        assert (result.status, result.oom_killed) == ("memory_limit", True)


def test_a_cancelled_start_leaves_no_container():
    name = os.urandom(6).hex()

    async def cancel_once_it_exists():
        chosen = backend(image=BUSYBOX, labels={"box": name})
        task = asyncio.create_task(hutch.arun("sleep 600", "sh", backend=chosen))
        await asyncio.to_thread(eventually, lambda: containers(f"box={name}"))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_once_it_exists())
    eventually(lambda: not containers(f"box={name}"))


def test_a_pool_hands_out_warm_containers_and_removes_them():
    name = os.urandom(6).hex()
    with hutch.Pool(size=2, backend=backend(image=BUSYBOX, labels={"box": name})) as pool:
        eventually(lambda: len(containers(f"box={name}")) == 2)
        for _ in range(3):
            with pool.sandbox() as box:
                assert box.exec("ls; touch used").check().stdout == ""
    eventually(lambda: not containers(f"box={name}"))


def test_a_workspace_is_a_volume_that_outlasts_its_container(tmp_path):
    options = {"backend": backend(image=BUSYBOX), "workspace": "kept"}
    before = volumes()
    try:
        with hutch.Sandbox(**options) as box:
            box.exec("mkdir d; echo hi > d/a; ln d/a b; ln -s /etc/passwd out").check()
            assert [(each.backend, each.busy) for each in hutch.workspaces.list()] == [
                ("docker", True)
            ]
            for use in (
                lambda: hutch.run("", "sh", **options),
                lambda: hutch.workspaces.remove("kept"),
                lambda: hutch.workspaces.export("kept", tmp_path / "kept.tar"),
            ):
                with pytest.raises(hutch.WorkspaceBusyError):
                    use()
        assert hutch.run("cat d/a; echo more >> b", "sh", **options).check().stdout == "hi\n"
        full = hutch.run("head -c 30m /dev/zero > big; sleep 20", "sh", disk="8m", **options)
        assert full.status == "disk_limit"
        hutch.run("rm big", "sh", **options).check()
        assert hutch.workspaces.export("kept", tmp_path / "kept.tar") == ["out"]
        with tarfile.open(tmp_path / "kept.tar") as archive:
            assert sorted(archive.getnames()) == ["b", "d", "d/a"]
            assert archive.extractfile("d/a").read() == b"hi\nmore\n"
    finally:
        hutch.workspaces.remove("kept", backend="docker")
    assert hutch.workspaces.list() == []
    assert not [name for name in volumes() - before if name.endswith("-kept")]
