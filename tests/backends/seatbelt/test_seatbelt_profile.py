"""The profile's text, read by a small model of Seatbelt's path rules. No Mac is involved."""

import os
import re

import pytest

from hutch._backends.seatbelt.backend import unsupported_on_macos
from hutch._backends.seatbelt.profile import SYSTEM, Grants, Profile
from hutch._host_folders.resolve import below, find_host_folders
from hutch._launch.programs.footprint import following
from hutch._model.operations import Spec
from hutch._model.policy import Policy


def arguments_for(own, programs=(), **policy):
    spec = Spec(Policy(**policy))
    host = find_host_folders(spec)
    network = spec.policy.network == "host"
    return Profile(
        Grants(following(map(str, programs)), [str(own)], host, network, "mark")
    ).arguments()


def parse(text):
    stack = [[]]
    for token in re.findall(r';.*|#?"[^"]*"|[()]|[^\s()]+', text):
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        elif not token.startswith(";"):
            stack[-1].append(token.strip('"'))
    (rules,) = stack
    return rules


def allows(arguments, operation, path):
    values = dict(each[2:].split("=", 1) for each in arguments[2:-1])

    def matches(kind, *operands):
        if kind not in ("literal", "subpath"):
            return False
        paths = [each if isinstance(each, str) else values[each[1]] for each in operands]
        rests = [below(str(path), each) for each in paths]
        return "" in rests or (kind == "subpath" and any(rests))

    verdict = None
    for action, *rest in parse(arguments[1])[1:]:
        names = [each.rstrip("*") for each in rest if isinstance(each, str)]
        filters = [each for each in rest if isinstance(each, list)]
        is_named = names == ["default"] or operation.startswith(tuple(names))
        if is_named and (not filters or any(matches(*each) for each in filters)):
            verdict = action
    return verdict == "allow"


@pytest.fixture
def top(tmp_path):
    for name in ("own/a", "data/a", "repo/a", "repo/.git/config", "repo/app/.env", "repo/ro/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path.resolve()


def test_only_what_the_policy_names_is_allowed(top):
    made = arguments_for(top / "own", SYSTEM, read=[top / "data"], write=[top / "repo"])
    assert parse(made[1])[:2] == [["version", "1"], ["deny", "default"]]
    names = ("own/a", "data/a", "repo/a", "other", "data-2/a", ".")
    readable = [name for name in names if allows(made, "file-read-data", top / name)]
    writable = [name for name in names if allows(made, "file-write-data", top / name)]
    assert (readable, writable) == (["own/a", "data/a", "repo/a"], ["own/a", "repo/a"])
    assert allows(made, "file-read-metadata", top)
    assert allows(made, "process-exec", "/usr/bin/env")
    for path in ("/System/Volumes/Data/Users/a", "/opt/homebrew/var/db", "/usr/local/etc/a"):
        assert not allows(made, "file-read-data", path)


def test_parts_of_a_writable_folder_are_taken_back(top):
    repo = top / "repo"
    made = arguments_for(top / "own", write=[repo], read=[repo / "ro"], hide=["**/.env"])
    for name in (".git/config", "ro/a"):
        assert allows(made, "file-read-data", repo / name)
        assert not allows(made, "file-write-data", repo / name)
    for operation in ("file-read-data", "file-write-data", "process-exec"):
        assert not allows(made, operation, repo / "app/.env")
    assert allows(made, "file-write-create", repo / "app/new")
    assert allows(made, "file-write-unlink", repo / "a")
    for folder in (repo, repo / "app", repo / "ro", top / "own"):  # or a rule could be left behind
        assert not allows(made, "file-write-unlink", folder)


def test_a_folder_behind_a_link_is_guarded_at_its_real_path(top):
    (top / "link").symlink_to("repo")
    made = arguments_for(top / "own", write=[top / "link"], hide=["app/.env"])
    assert allows(made, "file-read-metadata", top / "link")
    assert allows(made, "file-write-data", top / "repo/a")
    assert not allows(made, "file-read-data", top / "repo/app/.env")
    assert not allows(made, "file-write-data", top / "repo/.git/config")


def test_sockets_are_only_the_sandboxes_own_unless_the_network_is_given(top):
    closed = arguments_for(top / "own", write=[top / "repo"])
    opened = arguments_for(top / "own", write=[top / "repo"], network="host")
    assert "remote ip" in opened[1]
    assert " ip " not in closed[1]
    for made in (closed, opened):
        assert allows(made, "network-outbound", top / "own/socket")
        assert not allows(made, "network-outbound", top / "repo/socket")


@pytest.mark.parametrize(
    "name",
    ['a"b', '")) (allow default) ((', "a\n(allow default)", "a\\", "a;b", "a=b", "-p x", "é\u202e"],
)
def test_no_name_can_change_the_rules(top, name):
    def made_with(folder):
        (top / "x" / folder / ".git").mkdir(parents=True)
        return arguments_for(top / "own", write=[top / "x" / folder])

    plain, odd = made_with("plain"), made_with(name)
    assert odd[1] == plain[1]
    assert str(top) not in odd[1]
    assert all(re.match(r"-DP\d+=(/|mark)", each) for each in odd[2:-1])
    assert allows(odd, "file-write-data", top / "x" / name / "new")
    assert not allows(odd, "file-write-data", top / "x" / name / ".git/config")


def test_what_it_cannot_do_is_reported(top, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 501)
    in_place = Policy(read=[top / "data"], write=[top / "repo"], hide=["app"])
    assert unsupported_on_macos(Spec(in_place)).keys() == {"cpus", "preload"}
    assert "own path" in unsupported_on_macos(Spec(Policy(read={"/data": top / "data"})))["read"]
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert "root" in unsupported_on_macos(Spec(Policy()))["security"]
