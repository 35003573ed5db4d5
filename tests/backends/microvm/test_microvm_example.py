import subprocess
import sys
from pathlib import Path

from support_docker import PYTHON, build_images
from support_needs import require_backend

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/four_boundaries.py"
BACKENDS = ("native", "docker", "wasm", "microvm")
EXPECTED = (
    "program median: 31",
    "endless loop timeout",
    "long sleep timeout",
    "memory hog memory_limit",
)


def test_one_program_and_three_misbehaving_ones_on_four_backends(vm):
    for name in BACKENDS:
        require_backend(name)
    build_images("python")
    command = [sys.executable, EXAMPLE, "--image", PYTHON, "--accel", "tcg"]
    done = subprocess.run(command, capture_output=True, text=True)
    printed = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert printed == [f"{name} {line}" for name in BACKENDS for line in EXPECTED], done.stderr
    assert done.returncode == 0
