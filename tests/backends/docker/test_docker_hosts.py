"""What of the host meets the engine's own doings: the caller's Python, and shown folders."""

import os
import subprocess

import pytest
from support_builds import build_python
from support_docker import BUSYBOX, RUN, backend, docker, eventually

import hutch

pytestmark = pytest.mark.usefixtures("engine")

RUN_WITH_A_RUNTIME_OF_ITS_OWN = f"""
import hutch
from hutch._backends.docker import runtime_volume
runtime_volume._source_digest = {RUN!r}.encode
runtime_volume._INSTALLATION = "hutch.build-{RUN}"
backend = hutch.Docker(image={BUSYBOX!r}, pull="never", labels={{"test-run": {RUN!r}}})
print(hutch.run("ls /.hutch/lib", "sh", backend=backend).stdout)
"""


@pytest.fixture
def runtime_removed():
    yield
    for name in docker("volume", "ls", "--quiet", "--filter", f"label=hutch.build-{RUN}").split():
        eventually(lambda name=name: not docker("ps", "-aq", "--filter", f"volume={name}"))
        docker("volume", "rm", name)


@pytest.mark.needs("cc")
@pytest.mark.parametrize("by_origin", [True, False], ids=["$ORIGIN", "LD_LIBRARY_PATH"])
def test_the_callers_python_is_packed_however_it_finds_its_library(
    tmp_path, runtime_removed, by_origin
):
    aiodocker = pytest.importorskip("aiodocker")
    python = build_python(tmp_path, by_origin=by_origin)
    folders = [os.path.dirname(package.__path__[0]) for package in (hutch, aiodocker)]
    env = os.environ | {"PYTHONPATH": ":".join(folders)}
    env |= {} if by_origin else {"LD_LIBRARY_PATH": str(tmp_path / "lib")}
    command = [python, "-c", RUN_WITH_A_RUNTIME_OF_ITS_OWN]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ".so.9.9" in done.stdout, done.stderr


def test_a_folder_in_which_the_engine_would_mount_its_own_files_is_refused(tmp_path):
    with pytest.raises(hutch.PolicyError, match="'/etc/hosts"):
        hutch.run("", "sh", read={"/etc": tmp_path}, backend=backend(image=BUSYBOX))


def test_a_folder_that_holds_a_volume_of_the_images_is_refused_until_that_is_named(tmp_path):
    (tmp_path / "db").mkdir()
    (tmp_path / "db/own").touch()
    tmp_path.chmod(0o755)
    image = f"hutch-test/volume-{RUN}"
    docker("build", "-q", "--tag", image, "-", input=f"FROM {BUSYBOX}\nVOLUME /data/db\n")
    try:
        with pytest.raises(hutch.PolicyError, match="'/data/db'"):
            hutch.run("", "sh", read={"/data": tmp_path}, backend=backend(image=image))
        both = {"/data": tmp_path, "/data/db": tmp_path / "db"}
        result = hutch.run("ls /data/db", "sh", read=both, backend=backend(image=image))
        assert result.stdout == "own\n"
    finally:
        eventually(lambda: not docker("ps", "-aq", "--filter", f"ancestor={image}"))
        docker("rmi", image)
