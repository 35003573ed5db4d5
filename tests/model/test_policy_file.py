import pytest

from hutch._model.errors import PolicyError
from hutch._model.policy import Policy, resolve_policy


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.toml"


def test_empty_file_is_the_default_policy(file):
    file.touch()
    assert Policy.load(file) == Policy()


def test_keywords_win_over_a_file(file, monkeypatch):
    file.write_text("timeout = 5\ncpus = 2")
    monkeypatch.chdir(file.parent)
    assert resolve_policy(file.name, {"timeout": 9}) == Policy(timeout=9, cpus=2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version = 2\nnew_field = 1", "upgrade hutch"),
        (b"version = true", "write version = 1"),
        (b'preset = "strcit"', "did you mean 'strict'"),
        (b'presets = "strict"', "did you mean 'preset'"),
        (b'memroy = "1g"', "did you mean 'memory'"),
        (b"timeout = 5\nmemory = 1g", "not valid TOML.*line 2"),
        (b'timeout = "5s"', "seconds, as numbers"),
        (b"[env]\nDEBUG = 1", "'DEBUG' must be text"),
        (b'[env]\nA = "1"\nmemory = "64m"', r"'memory' is inside \[env\]"),
        (b"[security]\nusr = 1", "did you mean 'user'"),
        pytest.param("timeout = 5".encode("utf-16"), "save it as UTF-8", id="utf-16"),
        pytest.param(b"#" * (2**20 + 1), "larger than 1m", id="huge"),
        pytest.param(b"read = " + b"[" * 100_000, "nested too deeply|not valid TOML", id="deep"),
    ],
)
def test_error_names_the_file_and_the_cause(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(PolicyError, match=cause) as caught:
        Policy.load(file)
    assert str(caught.value).startswith(f"policy file '{file}': ")


def test_missing_file_gets_the_nearest_name(file):
    file.touch()
    with pytest.raises(PolicyError, match=r"did you mean '.*/policy\.toml'"):
        Policy.load(file.with_name("polcy.toml"))


def test_folder_is_not_a_policy_file(tmp_path):
    with pytest.raises(PolicyError, match="cannot be read"):
        Policy.load(tmp_path)
