"""hutch reads git's files as git does."""

import contextlib
import os
import subprocess

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st
from support_git import on_host

from hutch._host_folders.git_format import config
from hutch._host_folders.git_format.config import Setting
from hutch._host_folders.git_format.ignore import is_ignored
from hutch._host_folders.git_format.index import Index
from hutch._host_folders.git_guard.walk import walk

pytestmark = pytest.mark.needs("git")
one_project = settings(suppress_health_check=list(HealthCheck))


def joined(pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


HEADERS = st.sampled_from(["[a]", "[A.b]", '[a "B"]', '[a\t"\\"\\x]"]', '[a ""]', "\ufeff[a]"])
VALUES = joined([*"xé \t\r#;=[", '" #"', '""', "\\\n", "\\\r\n", "\\n", "\\\\", '\\"'])
LINES = st.one_of(
    HEADERS,
    st.builds("{}{}={}\n".format, st.sampled_from(["k", "K-1"]), joined(" \t", 2), VALUES),
    joined([*'k"\\\n\r\0\v #]', "\r\n"], 2),
)
CONFIGS = st.builds(lambda first, rest: first + "".join(rest), HEADERS, st.lists(LINES, max_size=6))


def as_git_reads(content):
    command = ["git", "config", "--file", "-", "--list", "-z"]
    listed = subprocess.run(command, input=content, capture_output=True, check=True).stdout
    entries = (each.partition("\n") for each in os.fsdecode(listed).split("\0")[:-1])
    return [Setting(key, value if has_value else None) for key, has_value, value in entries]


def spaced(settings):
    """Before 2.45, git turned a tab in a value into a space."""
    return [(key, value and value.translate({9: " ", 13: " "})) for key, value in settings]


@pytest.mark.fuzz
@given(CONFIGS)
@example("[a]k=x\\")
@example("[a]k=x # \\\nb=c")
def test_a_config_that_is_read_whole_means_the_same_to_git(text):
    settings, is_whole = config.parse(text.encode())
    if is_whole:
        assert spaced(settings) == spaced(as_git_reads(text.encode()))
    assert as_git_reads(config.serialize(settings)) == settings


def test_a_config_as_windows_saves_it_is_read():
    content = '\ufeff[Core]\r\n\r\n\tHooksPath = "a b" ; why\r\n'.encode()
    assert config.parse(content) == ([("core.hookspath", "a b")], True)


@pytest.mark.parametrize(
    ("key", "harmless", "harmful"),
    [
        ("remote.a.url", "git@example.org:a.git", "ext::sh"),
        ("remote.a.url", "https://example.org/a", "helper://a"),
        ("branch.a.remote", "origin", "--upload-pack=sh"),
        ("submodule.a.update", "rebase", "!sh"),
        ("core.fsmonitor", "false", "false; sh"),
        ("extensions.refstorage", "reftable", "files:///elsewhere"),
    ],
)
def test_some_keys_are_harmless_only_with_some_values(key, harmless, harmful):
    assert config.is_harmless(Setting(key, harmless))
    assert not config.is_harmless(Setting(key, harmful))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_index_lists_what_git_lists(project, version):
    names = "a ab é a.b/{c,d}$(printf 'x%.0s' {1..200}) z"
    on_host(project, f"mkdir a.b; touch {names}; git add .; git write-tree")
    mark = "git update-index --skip-worktree ab;" if version > 2 else ""
    listed = on_host(
        project, f"{mark} git update-index --index-version {version}; git ls-files -tz"
    )
    index = Index((project / ".git/index").read_bytes(), [])
    assert "".join(f"{'HS'[e.skips_worktree]} {e.path.decode()}\0" for e in index) == listed
    assert index.stays_in_work_tree()


@pytest.mark.parametrize("path", ["../abcdef", "/abcdefgh", ".GIT/abcd", ".g\u200cit/a"])
def test_an_index_that_leads_out_is_noticed(project, path):
    on_host(project, "touch 123456789; git add .")
    content = (project / ".git/index").read_bytes().replace(b"123456789", path.encode())
    assert path.encode() in [entry.path for entry in Index(content, [])]
    assert not Index(content, []).stays_in_work_tree()


@pytest.mark.fuzz
@one_project
@given(st.dictionaries(st.integers(0, 120), st.integers(0, 255)), st.integers(0, 140))
def test_a_damaged_index_raises_only_value_error(project, damage, length):
    content = bytearray((project / ".git/index").read_bytes())
    for position, byte in damage.items():
        content[position] = byte
    with contextlib.suppress(ValueError):
        assert len(list(Index(bytes(content[:length]), []))) <= 2


GLOBS = st.sampled_from(["a", "b", ".env", "*", "**", "*.e?v", "[ab]", "[^a]", "\\a", ".*"])
RULES = st.lists(
    st.builds(
        lambda start, globs, end: start + "/".join(globs) + end,
        st.sampled_from(["", "", "!", "/", "!/", "#"]),
        st.lists(GLOBS, min_size=1, max_size=3),
        st.sampled_from(["", "", "/", " ", "\r"]),
    ),
    max_size=3,
).map("\n".join)


@pytest.mark.fuzz
@one_project
@given(RULES, RULES, RULES)
def test_what_is_ignored_is_what_git_ignores(project, exclude, outer, inner):
    paths = [".env", "b", "a/.env", "a/a", "a/b/.env"]
    files = {".git/info/exclude": exclude, ".gitignore": outer, "a/.gitignore": inner}
    (project / "a/b").mkdir(parents=True, exist_ok=True)
    for name, text in (dict.fromkeys(paths, "") | files).items():
        (project / name).write_text(text + "\n")
    added = on_host(project, "git ls-files --others --exclude-standard").split()
    for path in paths:
        assert is_ignored(str(project), f"{project}/.git", f"{project}/{path}") != (path in added)


def test_a_walk_goes_on_when_a_folder_is_moved_from_under_it(tmp_path):
    top, seen = tmp_path / "top", []
    for name in ("top/a/x/deep/er", "top/a/y/deep/er", "outside/x", "outside/y"):
        (tmp_path / name).mkdir(parents=True)

    def visit(fd, place):
        seen.append(os.readlink(f"/proc/self/fd/{fd}"))
        if place.path == f"{top}/a/y/deep":
            (top / "a/y").rename(tmp_path / "outside/moved")
        return [place.child(name) for name in sorted(os.listdir(fd))]

    walk(str(top), visit, pytest.fail)
    assert f"{top}/a/x/deep/er" in seen
    assert f"{tmp_path}/outside/x" not in seen
