"""Git in a sandbox takes nothing that `hide` covers for a change."""

import json
import re
import subprocess

import pytest
from support_git import IDENTITY, on_host

import hutch

pytestmark = pytest.mark.usefixtures("native")

SECRETS = "mkdir keys; echo secret | tee prod.env keys/a; git add .; git commit -qm secrets\n"
WORK = """
    set -e
    echo two > f; git diff --name-only; git stash -q; git stash show --name-only
    git checkout -q .; git reset -q --hard; git stash pop -q; git add -A; git commit -qam work
"""


def work(folder, hide, git_dir=".git", **options):
    options = {"write": git_dir and [folder / git_dir], "env": IDENTITY, **options}
    return hutch.run(WORK, "bash", backend="native", project=folder, hide=hide, **options)


def assert_only_its_own_changes(project, result):
    assert result.check().stdout == "f\nf\n"
    assert on_host(project, "git show --format= --name-only; git status -s") == "f\n"


@pytest.mark.parametrize("git_dir", [".git", None])
@pytest.mark.parametrize(
    ("hide", "named"), [("prod.env", "prod.env"), ("keys", "keys/a"), ("**/a", "keys/a")]
)
def test_a_tracked_path_is_refused_by_name(project, hide, named, git_dir):
    on_host(project, SECRETS)
    with pytest.raises(hutch.PolicyError, match=f"'{named}', which git tracks in '{project}'"):
        work(project, hide, git_dir)
    assert (project / "f").read_text() == "one\n"


def test_an_ordinary_user_is_refused_too(ordinary_user, project):
    on_host(project, SECRETS)
    subprocess.run(["chown", "-R", str(ordinary_user.uid), project], check=True)
    options = json.dumps({"project": ".", "write": ".git", "hide": "prod.env"})
    done = ordinary_user.run("-c", f"import hutch; hutch.run('', **{options})", cwd=project)
    assert "PolicyError: hide covers 'prod.env'" in done.stderr


@pytest.mark.parametrize(
    "change",
    [
        "git update-index --index-version 4",
        "git update-index --split-index",
        "git update-index --assume-unchanged prod.env",
        "git sparse-checkout set --sparse-index other; git update-index --skip-worktree prod.env",
        "rm -rf .git; git init -q --object-format=sha256; git add .",
    ],
)
def test_any_kind_of_index_is_read(project, change):
    on_host(project, SECRETS + change)
    with pytest.raises(hutch.PolicyError, match=r"'prod\.env', which git tracks"):
        work(project, "prod.env")


def test_a_damaged_index_is_named(project):
    on_host(project, SECRETS + "truncate -s 50 .git/index")
    with pytest.raises(hutch.PolicyError, match=r"\.git/index' cannot be read"):
        work(project, "prod.env")


def test_a_link_to_a_tracked_file_is_refused(project):
    on_host(project, SECRETS + "ln -s prod.env .env")
    with pytest.raises(hutch.PolicyError, match=r"'prod\.env'"):
        work(project, ".env")


def test_a_linked_worktree_is_refused(project):
    on_host(project, SECRETS + "git worktree add -q ../tree")
    with pytest.raises(hutch.PolicyError, match=f"tracks in '{project.parent}/tree'"):
        work(project.parent / "tree", "prod.env", None, write=[project / ".git"])


def test_part_of_a_submodule_is_refused_but_not_all_of_it(project):
    add = "git -c protocol.file.allow=always submodule -q add ../lib; git commit -qm lib"
    on_host(project, f"new ../lib; {add}")
    with pytest.raises(hutch.PolicyError, match=f"'f', which git tracks in '{project}/lib'"):
        work(project, "lib/f")
    assert_only_its_own_changes(project, work(project, "lib"))


def test_a_file_that_git_would_add_is_refused(project):
    on_host(project, "echo secret > .env")
    with pytest.raises(hutch.PolicyError, match=rf"{project}/\.env', which git does not ignore"):
        work(project, ".env")
    hutch.run("", project=project, hide=".env").check()


@pytest.mark.parametrize(
    "remedy",
    [
        "git update-index --skip-worktree prod.env keys/a",
        "git rm -rq --cached prod.env keys; git commit -qm a\n"
        "printf 'keys\\n*.env' > .git/info/exclude",
    ],
)
def test_what_the_refusal_advises_works(project, remedy):
    on_host(project, SECRETS + remedy)
    assert_only_its_own_changes(project, work(project, ["prod.env", "keys"]))
    assert on_host(project, "cat prod.env keys/a") == "secret\nsecret\n"


@pytest.mark.parametrize("name", ["more", "-a b's", "f*x", ":f", "`a`\n\x1b$(b)", "é\udcff"])
@pytest.mark.parametrize("kind", ["folder", "file"])
def test_one_advised_command_covers_all_that_is_hidden(project, name, kind):
    for file in (f"{name}/a", f"{name}/b/c") if kind == "folder" else (name,):
        (project / file).parent.mkdir(exist_ok=True)
        (project / file).write_text("secret")
    on_host(project, SECRETS)
    hide = ["prod.env", "keys" if kind == "folder" else "keys/a", name]
    with pytest.raises(hutch.PolicyError) as refusal:
        work(project, hide)
    (command,) = re.findall("run `(.*)` there", str(refusal.value))
    assert command.isprintable()
    on_host(project, command)
    assert_only_its_own_changes(project, work(project, hide))


def test_nothing_is_refused_where_git_cannot_see_the_repository(project):
    on_host(project, SECRETS)
    for options in (
        {"project": project, "hide": ["prod.env", ".git"]},
        {"project": project / "keys", "hide": "a"},
    ):
        result = hutch.run("git diff", "bash", backend="native", **options)
        assert "not a git repository" in result.stderr.lower()
