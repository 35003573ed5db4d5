"""What must work on macOS and Windows, run here with the calls that they lack taken away."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it stands in for the other systems"),
    pytest.mark.parametrize("platform", ["darwin", "win32"]),
]

NEED_LINUX = {"native", "landlock", "bubblewrap", "firejail"}


def run_on(platform, code, *arguments):
    helpers = str(Path(__file__).parents[1] / "backends/seatbelt")
    start = f"import sys; sys.path.append({helpers!a}); from pretend_platform import pretend"
    program = f"{start}; pretend({platform!r})\nimport hutch\n{code}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    # No test here needs an engine, so none is asked.
    env = os.environ | {"DOCKER_HOST": f"unix://{os.environ['HUTCH_HOME']}/absent.sock"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=100)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_every_public_name_loads(platform):
    done = run_on(platform, "for name in dir(hutch): getattr(hutch, name)\nprint(hutch.Sandbox)")
    assert "Sandbox" in done.stdout


def test_policies_and_validate_work(platform):
    code = """
print(hutch.Policy.strict().replace(memory="1g", read=["."]).memory)
print(hutch.validate("sudo rm -rf /", language="bash").safe)
"""
    assert run_on(platform, code).stdout.split() == [str(2**30), "False"]


def test_backends_that_need_linux_say_so(platform):
    code = "import json; print(json.dumps({b.name: b.reason for b in hutch.backends()}))"
    reasons = json.loads(run_on(platform, code).stdout)
    assert {"native", "landlock", "docker"} <= reasons.keys()
    for name, reason in reasons.items():
        assert "cannot be loaded" not in (reason or "")
        assert name not in NEED_LINUX or "Linux" in reason


def test_a_run_with_no_backend_is_refused_with_reasons(platform):
    code = """
try:
    hutch.run("print(1)")
except hutch.BackendUnavailableError as error:
    print(error)
"""
    assert "Linux" in run_on(platform, code).stdout


def test_the_docker_backend_imports_whole(platform):
    pytest.importorskip("aiodocker")
    code = """
import importlib, pkgutil, hutch._backends.docker as package
for module in pkgutil.iter_modules(package.__path__):
    if module.name != "pack":  # a program, which runs on Linux
        importlib.import_module(f"{package.__name__}.{module.name}")
"""
    assert run_on(platform, code).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        *(([*words, "--help"], 0) for words in ([], ["run"], ["exec"], ["shell"], ["workspace"])),
        (["run", "-c", "print(1)"], 125),
    ],
    ids=str,
)
def test_the_command_line_starts(platform, arguments, status):
    done = run_on(platform, "from hutch._cli import main; sys.exit(main())", *arguments)
    assert done.returncode == status, done.stderr
