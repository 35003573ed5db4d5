"""A real Ray of two nodes, in a network namespace. It is slow to start, so one serves for all."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support_batch import BENCHMARKS
from support_needs import unavailable


@pytest.fixture
def ray_here(native):
    """Ray is only ever started in a network namespace, which takes root to make."""
    if not (
        find_spec("ray") and sys.platform == "linux" and not os.geteuid() and shutil.which("ip")
    ):
        unavailable("ray", "this needs ray, iproute2 and root")


@pytest.mark.timeout(400)
def test_every_job_has_exactly_one_result_though_a_node_is_killed(ray_here, tmp_path):
    script = Path(__file__).with_name("two_ray_nodes.py")
    env = os.environ | {"PYTHONPATH": f"{BENCHMARKS}:{Path(__file__).parents[1]}/support"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_missing_extra_is_named():
    code = (
        "import sys, hutch; sys.modules['ray'] = None; next(hutch.run_many([''], executor='ray'))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "BackendUnavailableError: the ray extra is missing" in done.stderr
