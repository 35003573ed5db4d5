"""Any image runs unchanged, and hutch's own can be built."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support_docker import (
    BUSYBOX,
    NODE,
    PYTHON,
    RUN,
    backend,
    derived,
    docker,
    eventually,
    inspect,
    opened,
)

import hutch

pytestmark = pytest.mark.usefixtures("engine")


def test_an_image_without_python_or_a_c_library():
    with opened(image=BUSYBOX, files={"a": "text"}) as (box, _):
        assert box.exec("cat a | wc -c").stdout == "4\n"
        assert box.exec("python -V").exit_code == 127
        with pytest.raises(hutch.BackendUnavailableError, match="has no 'python'"):
            box.run("print(1)")


def test_an_images_own_settings_neither_break_the_guest_nor_are_lost():
    instructions = (
        "RUN echo app:x:4321:4321::/:/bin/sh > /etc/passwd",
        "USER app",
        "ENV GREETING=hello PYTHONHOME=/none LD_LIBRARY_PATH=/none PATH=/opt/bin:/bin",
        "WORKDIR /srv",
        "VOLUME /data",
        'ENTRYPOINT ["false"]',
        'CMD ["never"]',
        "HEALTHCHECK --interval=1s CMD touch /tmp/checked",
    )
    with (
        derived(BUSYBOX, *instructions) as image,
        opened(image=image, disk="8m") as (box, container),
    ):
        result = box.exec("whoami; pwd; echo $GREETING $PYTHONHOME ${PATH%%:*}")
        assert result.stdout == "app\n/workspace\nhello /none /opt/bin\n"
        assert box.exec("head -c 30m /dev/zero > /data/big").status == "disk_limit"
        assert "Health" not in inspect(container)["State"]


@pytest.mark.parametrize("workdir", ["/app/src", "/tmp/job", "/tmp"])
def test_the_workspace_can_be_elsewhere(workdir):
    with opened(image=BUSYBOX, workdir=workdir) as (box, _):
        assert box.exec("touch a /tmp/b; pwd").check().stdout == f"{workdir}\n"
        assert "a" in [entry.path for entry in box.files.list()]


@pytest.fixture
def new_runtime(monkeypatch):
    """Has hutch look for a runtime volume that is this test's alone."""
    monkeypatch.setattr("hutch._backends.docker.runtime_volume._source_digest", RUN.encode)
    monkeypatch.setattr("hutch._backends.docker.runtime_volume._INSTALLATION", f"hutch.test-{RUN}")

    def names():
        return docker("volume", "ls", "--quiet", "--filter", f"label=hutch.test-{RUN}").split()

    yield names
    for name in names():
        eventually(lambda name=name: not docker("ps", "-aq", "--filter", f"volume={name}"))
        docker("volume", "rm", name)


def echo(word):
    with hutch.Sandbox(backend=backend(image=BUSYBOX)) as box:
        return box.exec(["echo", "-n", word]).stdout


def test_the_runtime_is_filled_once_and_repaired_when_half_filled(new_runtime):
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(echo, "abc")) == ["a", "b", "c"]
    (volume,) = new_runtime()
    damage = ["rm", "/v/loader", "/v/complete"]
    docker("run", "--rm", "--network=none", f"--volume={volume}:/v", BUSYBOX, *damage)
    assert echo("mended") == "mended"


def test_the_runtime_is_packed_in_an_image_when_the_callers_python_will_not_do(
    official_stand_ins, new_runtime, monkeypatch
):
    monkeypatch.setattr("hutch._backends.docker.runtime_volume.can_pack_here", lambda _: False)
    monkeypatch.setattr("hutch._backends.docker.runtime_volume.OFFICIAL_IMAGES", {"python": PYTHON})
    with opened(image=BUSYBOX) as (box, _):
        assert box.exec("cd /.hutch/lib; echo python*").stdout == "python3.14\n"


@pytest.mark.parametrize("kind", ["python", "node", "full"])
def test_hutchs_own_images_build(official_stand_ins, kind):
    tag = f"hutch-test/{RUN}-{kind}"
    flags = ["--tag", tag, "--python-base", PYTHON, "--node-base", NODE]
    command = [sys.executable, "-m", "hutch", "image", "build", kind, *flags]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    try:
        with opened(image=tag) as (box, _):
            found = box.exec("whoami; python -V; node -v").stdout
        assert found.startswith("sandbox\n")
        assert ("Python 3.14" in found, "v24." in found) == (kind != "node", kind != "python")
        assert inspect(tag)["Size"] < 500e6
    finally:
        docker("image", "rm", tag)


def test_a_failed_build_gives_its_reason():
    flags = ["python", "--tag", f"hutch-test/{RUN}", "--python-base", "127.0.0.1:1/absent"]
    command = [sys.executable, "-m", "hutch", "image", "build", *flags]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 125 and "cannot pull 127.0.0.1:1/absent" in built.stderr
