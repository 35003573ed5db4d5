"""Options that have been seen before are not parsed again, and that never changes an answer."""

import os
import pickle
import subprocess
import sys

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize(
    ("name", "valid", "equal"),
    [("timeout", 1, True), ("processes", 20, 20.0), ("warm", True, 1), ("network", False, 0)],
)
def test_a_value_is_not_taken_for_an_equal_one_of_another_type(name, valid, equal):
    hutch.run("", **{name: valid})
    with pytest.raises(hutch.PolicyError, match=name):
        hutch.run("", **{name: equal})


def test_a_policy_file_is_read_each_time(tmp_path):
    path = tmp_path / "policy.toml"
    for word in ("one", "two"):
        path.write_text(f'[env]\nWORD = "{word}"\n')
        assert hutch.run("printf $WORD", "bash", policy=str(path)).stdout == word


def test_a_relative_path_follows_the_current_folder(tmp_path, monkeypatch):
    for word in ("one", "two"):
        (tmp_path / word).mkdir()
        (tmp_path / word / "word").write_text(word)
        monkeypatch.chdir(tmp_path / word)
        assert hutch.run("cat word", "bash", project=".").stdout == word


def test_the_backend_follows_the_environment(monkeypatch):
    assert hutch.run("").backend == "native"
    monkeypatch.setenv("HUTCH_BACKEND", "host")
    assert hutch.run("").backend == "host"


def test_equal_policies_keep_their_own_order_of_variables():
    code = "import os; print(*(name for name in os.environ if len(name) == 1), sep='', end='')"
    for order in ("AB", "BA"):
        assert hutch.run(code, policy=hutch.Policy(env=dict.fromkeys(order, ""))).stdout == order


def test_a_policy_from_another_process_hashes_as_its_equal_here():
    dump = "import hutch, pickle, sys; pickle.dump(hutch.Policy(timeout=3), sys.stdout.buffer)"
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    pickled = subprocess.check_output([sys.executable, "-c", dump], env=env)
    assert pickle.loads(pickled) in {hutch.Policy(timeout=3)}
