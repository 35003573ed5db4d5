"""The conformance checks on `landlock`: as this user, as an ordinary one, and in a container."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import support_users
from support_conformance import CHECKS, NEEDS_A_CGROUP, SKIPS, assert_skipped_only, run_check
from support_needs import unavailable

pytestmark = [pytest.mark.usefixtures("landlock"), pytest.mark.timeout(900)]

SKIPPED = SKIPS["landlock"] | NEEDS_A_CGROUP
CONFORMANCE = ["-m", "hutch.testing", "--backend", "landlock"]
IMAGE = "hutch-test/debian"


def test_as_an_ordinary_user_on_the_oldest_abi():
    with support_users.ordinary() as user:
        done = user.run(*CONFORMANCE, env={"HUTCH_LANDLOCK_ABI": "3"})
    assert_skipped_only(SKIPPED, "landlock", done)


@pytest.mark.parametrize(
    "check",
    [each for each in CHECKS if re.search("memory|cpu|bomb|timeout", each.name)],
    ids=str,
)
def test_limits_as_this_user(check):
    """Which may have a cgroup, unlike the other two."""
    run_check(check, "landlock")


@pytest.fixture(scope="module")
def in_container():
    """Runs Python as an ordinary user, in a container with nothing but Docker's defaults."""
    build = [Path(__file__).parents[1] / "docker/build-images", "debian"]
    if not shutil.which("docker") or subprocess.run(build, capture_output=True).returncode:
        unavailable("docker", f"Docker cannot provide {IMAGE}")
    command = ["docker", "run", "--rm", "--pull=never", "--user=1234:1234"]
    command += ["--env=PYTHONPATH=/packages", "--env=HOME=/tmp"]
    for package in support_users.PACKAGES:
        command.append(f"--volume={package.__path__[0]}:/packages/{package.__name__}:ro")
    return lambda *args: subprocess.run(
        [*command, IMAGE, "python3", *args], capture_output=True, text=True
    )


def test_the_first_example_is_contained_in_a_default_container(in_container):
    code = """
import hutch
open("/tmp/secret", "w").write("x")
result = hutch.run("print(6 * 7); open('/tmp/secret')")
print(result.backend, result.stdout, result.stderr.splitlines()[-1].split(":")[0])
"""
    done = in_container("-c", code)
    assert done.stdout.split() == ["landlock", "42", "PermissionError"], done.stderr


def test_in_a_default_container(in_container):
    assert_skipped_only(SKIPPED, "landlock", in_container(*CONFORMANCE))
