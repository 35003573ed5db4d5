"""What is stored in the engine: a release's persistent workspace opens, and exports keep holes."""

import hashlib
import os
import tarfile

import pytest
from support_docker import DEBIAN, backend, docker
from support_stored import STORED, assert_whole

import hutch
from hutch._backends.docker import volumes

pytestmark = pytest.mark.usefixtures("engine")


def test_a_volume_of_version_1_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path))
    volume = f"hutch-workspace.{hashlib.sha256(bytes(tmp_path.resolve())).hexdigest()[:8]}-notes"
    labels = ("hutch=1", "hutch.user=65534:65534", "hutch.workspace=notes")
    docker("volume", "create", *(f"--label={label}" for label in labels), volume)
    try:
        with open(STORED / "1/docker-volume.tar.gz", "rb") as sample:
            run = ("run", "--rm", "--interactive", "--network=none", f"--volume={volume}:/volume")
            docker(*run, DEBIAN, "tar", "-xpzf", "-", "-C", "/volume", stdin=sample)
        assert [info.name for info in hutch.workspaces.list(backend=backend())] == ["notes"]
        with hutch.Sandbox(workspace="notes", backend=backend()) as box:
            assert_whole(box)
    finally:
        docker("volume", "rm", volume)


@pytest.mark.usefixtures("holes_can_be_found")
def test_holes_swell_neither_an_export_nor_the_hosts_disk(tmp_path, monkeypatch):
    def copy_members(saved, archive, real=volumes._copy_members):
        on_disk.append(os.fstat(saved.fileno()).st_blocks * 512)
        real(saved, archive)

    on_disk = []
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path))
    monkeypatch.setattr(volumes, "_copy_members", copy_members)
    try:
        with hutch.Sandbox(workspace="holes", backend=backend()) as box:
            box.exec(
                "printf head > a; truncate -s 9M a; printf tail >> a; truncate -s 20M z"
            ).check()
        hutch.workspaces.export("holes", tmp_path / "out.tar", backend=backend())
    finally:
        hutch.workspaces.remove("holes", backend=backend())
    assert on_disk[0] < 4 * 2**20 and (tmp_path / "out.tar").stat().st_size < 2**16
    with tarfile.open(tmp_path / "out.tar") as tar:
        assert tar.extractfile("a").read() == b"head".ljust(9 * 2**20, b"\0") + b"tail"
        assert tar.extractfile("z").read() == bytes(20 * 2**20)
