"""Engines that differ from the one here."""

import os
import subprocess
import sys
import threading

import pytest
from support_docker import BUSYBOX, RUN, backend, containers, derived, docker, inspect
from support_engine import like_docker_29_7, other_engine

import hutch

pytestmark = pytest.mark.usefixtures("engine")

WRITE_EVERYWHERE = "touch a /tmp/a /var/tmp/a ~/a"
# Where their answers to /info differ from Docker's.
PODMAN = {"Architecture": "amd64", "BuildahVersion": "1.33.7", "OperatingSystem": "fedora"}
SNAP = {
    "OperatingSystem": "Ubuntu Core 24",
    "SecurityOptions": ["name=apparmor", "name=seccomp,profile=builtin"],
}


@pytest.fixture
def docker_29_7(tmp_path):
    with other_engine(tmp_path / "s", unpacks=like_docker_29_7) as socket:
        yield backend(socket=socket, image=BUSYBOX)


def test_a_large_disk_is_writable_on_docker_29_7(docker_29_7):
    with derived(BUSYBOX, "VOLUME /data /data/inner") as image:
        code = f"{WRITE_EVERYWHERE} /data/a /data/inner/a"
        hutch.run(code, "sh", backend=docker_29_7, image=image, disk="300m").check()


def test_a_workspace_is_writable_on_docker_29_7(docker_29_7):
    options = {"backend": docker_29_7, "workspace": "new"}
    try:
        hutch.run("echo kept > a", "sh", **options).check()
        assert hutch.run("cat a", "sh", **options).stdout == "kept\n"
    finally:
        hutch.workspaces.remove("new", backend="docker")


def test_nothing_runs_if_an_engine_leaves_a_volume_to_root(tmp_path):
    hutch.run("", "sh", backend=backend(image=BUSYBOX))  # so that the runtime is filled
    with (
        other_engine(tmp_path / "s", unpacks=lambda member: False) as socket,
        pytest.raises(hutch.BackendError, match="the code's folders are its own"),
    ):
        hutch.run("", "sh", backend=backend(socket=socket, image=BUSYBOX), disk="300m")


def test_an_owner_killed_while_its_volumes_are_chowned_leaves_none(tmp_path):
    hutch.run("", "sh", backend=backend(image=BUSYBOX))
    name, uploading, killed = os.urandom(6).hex(), threading.Event(), threading.Event()
    code = f"""
import hutch
labels = {{"test-run": {RUN!r}, "box": {name!r}}}
chosen = hutch.Docker({str(tmp_path / "s")!r}, image={BUSYBOX!r}, labels=labels)
hutch.run("", "sh", backend=chosen, disk="300m")
"""

    def stall(member):
        uploading.set()
        killed.wait()

    with (
        other_engine(tmp_path / "s", unpacks=stall),
        subprocess.Popen([sys.executable, "-c", code]) as owner,
    ):
        try:
            assert uploading.wait(60)
            (container,) = containers(f"box={name}")
            own = {each["Name"] for each in inspect(container)["Mounts"] if each["RW"]}
        finally:
            owner.kill()
            killed.set()
    hutch.run("", "sh", backend=backend(image=BUSYBOX))
    assert own and not own & set(docker("volume", "ls", "--quiet").split())


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        (PODMAN, "is Podman, which hutch does not support"),
        (PODMAN | {"Architecture": "arm64"}, "is Podman"),
        (SNAP, "a snap, .* no-new-privileges"),
    ],
)
def test_an_engine_that_cannot_work_is_named_and_passed_over(info, cause, tmp_path, native):
    with other_engine(tmp_path / "s", info=info) as socket:
        chosen = backend(socket=socket, image=BUSYBOX)
        with pytest.raises(hutch.BackendUnavailableError, match=cause):
            hutch.run("", "sh", backend=chosen)
        assert hutch.run("", "sh", backend=[chosen, "native"]).backend == "native"


def test_a_stopped_podman_is_not_taken_for_a_stopped_docker(tmp_path):
    (tmp_path / "docker.sock").symlink_to("podman/podman.sock")
    with pytest.raises(hutch.BackendUnavailableError, match="is Podman"):
        hutch.run("", backend=backend(socket=tmp_path / "docker.sock"))


@pytest.mark.parametrize(
    ("info", "security"),
    [(SNAP, {"no_new_privileges": False}), (SNAP | {"SecurityOptions": []}, {})],
)
def test_a_snap_serves_where_apparmor_is_not_in_the_way(info, security, tmp_path):
    with other_engine(tmp_path / "s", info=info) as socket:
        chosen = backend(socket=socket, image=BUSYBOX)
        assert hutch.run("echo hi", "sh", backend=chosen, security=security).stdout == "hi\n"
