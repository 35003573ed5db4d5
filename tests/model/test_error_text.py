import pytest

from hutch._model.error_text import missing_path, unknown


@pytest.mark.parametrize("typed", ["pyhton", "PYTHON", "Python3"])
def test_unknown_name_gets_the_nearest_spelling(typed):
    message = str(unknown("language", typed, iter(["node", "python"])))
    assert message == f"unknown language {typed!r}; did you mean 'python'?"


def test_unknown_name_with_nothing_near_lists_the_choices():
    assert str(unknown("language", "cobol", ["node", "bash"])).endswith("from 'node', 'bash'")


@pytest.mark.parametrize("typed", ["a\nb", "\x1b[2J", "x" * 100_000], ids=["line", "esc", "long"])
def test_message_stays_one_short_printable_line(typed):
    for error in unknown("language", typed, ["python"]), missing_path("file", typed):
        assert str(error).isprintable()
        assert len(str(error)) < 800


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").touch()
    (tmp_path / "link").symlink_to("gone")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("typed", "ending"),
    [
        ("data/trian.csv", "did you mean 'data/train.csv'?"),
        ("Data/train.csv", "did you mean 'data/train.csv'?"),
        ("dta/other.csv", "did you mean 'data'?"),
        ("data/zzz/x", "there is no 'zzz' in 'data/'"),
        ("data/train.csv/x", "'data/train.csv' is not a folder"),
        ("link/x", "'link' is a broken link"),
        ("data/a\0b", "remove it"),
    ],
)
def test_missing_path_explains_its_first_bad_component(project, typed, ending):
    message = str(missing_path("read path", typed))
    assert message.startswith(f"read path {typed!r}")
    assert message.endswith(ending)


def test_missing_absolute_path_gets_an_absolute_suggestion(project):
    assert str(missing_path("file", f"{project}/dat")).endswith(f"mean '{project}/data'?")
