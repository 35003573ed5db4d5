import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support_git import on_host


@pytest.fixture
def project(monkeypatch):
    """A repository with one commit, beside an empty home. It can be given to another user."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    top = Path(tempfile.mkdtemp(prefix="hutch-test-", dir="/tmp"))
    top.chmod(0o755)
    for name in ("home", "project"):
        (top / name).mkdir()
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    on_host(top / "project", "new .")
    yield top / "project"
    subprocess.run(["chmod", "-R", "u+rwX", top])
    subprocess.run(["rm", "-rf", top])
