"""The example that puts packages, secrets, ports and snapshots together."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support_network import publish_wheel

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/allow_save_resume.py"


@pytest.mark.timeout(900)
def test_install_call_serve_save_and_resume(native, backend_named, web, site):
    image = backend_named("docker", image="python").image
    publish_wheel(site)
    env = {name: text for name, text in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    env |= {"PIP_INDEX_URL": f"{web.url}/simple", "PIP_CONFIG_FILE": os.devnull}
    command = [sys.executable, EXAMPLE, "--package", "demo", "--image", image]
    printed = subprocess.check_output(command, env=env | {"UV_NO_CONFIG": "1"}, text=True)
    said = dict(line.split(": ", 1) for line in printed.splitlines())
    assert re.fullmatch("hutch-secret-[0-9a-f]+", said["the key inside"])
    welcome = f"welcome, holder of {said['the key inside']}"
    assert said["the API"] == said["the page"] == said["on docker"] == welcome
    assert "403 hutch denied 127.0.0.1:" in said["a second host"]
    assert said["installed"] == said["still installed"] == "1"
