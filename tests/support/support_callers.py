"""Running a program that calls hutch, as this user or as an ordinary one with no cgroup."""

import json
import subprocess
import sys
import textwrap

import pytest
from support_needs import require_backend


def parametrize(*cases):
    """Each case is "backend", or "backend-ordinary" for a user who has no cgroup."""
    return pytest.mark.parametrize("call", cases, indirect=True)


@pytest.fixture
def call(request):
    """Runs a program in which `hutch` and `backend` are defined, and returns the JSON it prints."""
    backend, _, as_ordinary = request.param.partition("-")
    require_backend(backend)

    def run(program, **values):
        names = "".join(f"{name} = {value!r}\n" for name, value in values.items())
        source = f"import json, hutch\nbackend = {backend!r}\n{names}{textwrap.dedent(program)}"
        if as_ordinary:
            done = request.getfixturevalue("ordinary_user").run("-c", source)
        else:
            done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
