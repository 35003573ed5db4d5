import subprocess
import sys
from pathlib import Path

import pytest

import hutch

CHECKOUT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.usefixtures("native")


def run(example, folder=None):
    return subprocess.check_output([sys.executable, CHECKOUT / example], text=True, cwd=folder)


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in CHECKOUT.glob("tests/**/test_*.py"))
    examples = [path.name for path in CHECKOUT.glob("examples/*.*")]
    assert not [name for name in examples if f'"examples/{name}"' not in tests]


def test_an_agents_loop():
    printed = run("examples/agent_loop.py")
    assert printed.index("TypeError") < printed.index("status: ok\n[value]\n14")
    assert printed.endswith("They add up to 14.\n")


def test_an_mcp_client_gets_a_plot(tmp_path):
    assert "Lima      5" in run("examples/mcp_client.py", tmp_path)
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.needs("git")
def test_fixing_a_project():
    printed = run("examples/fix_a_project.py")
    assert printed.index("1 failed") < printed.index("before: error") < printed.index("1 passed")
    assert printed.endswith("after: ok\nFix add\nAdd calc\ndef add(a, b):\n    return a + b\n")


def test_hutchs_own_unit_tests_run_in_a_sandbox_on_this_checkout():
    units = ["tests/model/test_result.py", "tests/wire/test_framing.py"]
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-o", "cache_dir=/tmp/cache", *units]
    with hutch.Sandbox(project=CHECKOUT, policy="workstation") as box:
        assert " passed" in box.exec(command).check().stdout
