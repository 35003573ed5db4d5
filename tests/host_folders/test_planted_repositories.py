"""The user's git runs nothing that the code planted in a writable folder."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support_git import HELPERS, IDENTITY, on_host, runs_planted_code, set_aside
from support_needs import require_backend

import hutch
from hutch._host_folders.git_format import scan
from hutch._host_folders.git_guard import open_folder
from hutch._os import processes
from hutch.testing._expect import eventually

pytestmark = pytest.mark.usefixtures("native")

FSMONITOR = 'new sub; git -C sub config core.fsmonitor "$EVIL"'
AT_THE_TOP = "git add -A; git status"
COMMIT = "git commit --allow-empty -m next"
STOPPED_REBASE = """
    new sub; cd sub; git commit -q --allow-empty -m second; echo two > f; git commit -qam third
    GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~2
"""
FORGE_INDEX = """
    new sub; cd sub; arm xxxx/hooks/pre-commit; git add xxxx; rm -r xxxx
    python3 -c 'import hashlib
old = open(".git/index", "rb").read()[:-20].replace(b"xxxx/", b".git/")
open(".git/index", "wb").write(old + hashlib.sha1(old).digest())'
"""
# What the user has set up, what the code does, and what the user then runs.
ATTACKS = {
    "fsmonitor": ("", FSMONITOR, AT_THE_TOP),
    "hook": ("", "new sub; arm sub/.git/hooks/pre-commit", f"cd sub; {COMMIT}"),
    "filter": (
        "",
        'new sub; cd sub; git config filter.a.clean "$EVIL"; echo "* filter=a" > .gitattributes',
        "cd sub; git add -A",
    ),
    "include": (
        "",
        'new sub; git config -f more core.fsmonitor "$EVIL"\n'
        "git -C sub config include.path ../../more",
        AT_THE_TOP,
    ),
    "config.worktree": (
        "",
        "new sub; cd sub; git config extensions.worktreeConfig true\n"
        'git config --worktree core.fsmonitor "$EVIL"',
        AT_THE_TOP,
    ),
    "a key cut short by a NUL": (
        "",
        r"""new sub; arm sub/x; printf '[core "fsmonitor\0"]\nurl=./x\n' >> sub/.git/config""",
        AT_THE_TOP,
    ),
    "a huge config": (
        "",
        f"{FSMONITOR}; printf '#%0300000d\\n' 0 >> sub/.git/config",
        AT_THE_TOP,
    ),
    "a remote helper": (
        "",
        "new sub; cd sub; arm x; git config protocol.ext.allow always; git remote add a ext::./x",
        "cd sub; git fetch a",
    ),
    "gitfile": ("", FSMONITOR.replace("new", "new --separate-git-dir store"), AT_THE_TOP),
    "gitfile through /proc": (
        "",
        f"{FSMONITOR}; mv sub/.git store; echo gitdir: /proc/self/cwd/../store > sub/.git",
        "cd sub; git status",
    ),
    "gitfile to a repository of the user's": (
        "new ../other; git -C ../other config core.hooksPath .hooks",
        'arm sub/.hooks/pre-commit; echo "gitdir: ${PWD%/*}/other/.git" > sub/.git',
        f"cd sub; {COMMIT}",
    ),
    "link to a repository of the user's": (
        "git config core.hooksPath .hooks",
        "arm sub/.hooks/pre-commit; ln -s ../.git sub/.git",
        f"cd sub; {COMMIT}",
    ),
    "commondir with no HEAD": (
        "",
        f"{FSMONITOR}; cp -r sub/.git common; rm common/HEAD; : > sub/.git/config\n"
        "echo ../../common > sub/.git/commondir",
        AT_THE_TOP,
    ),
    "embedded bare repository": (
        "",
        f"{FSMONITOR}; mv sub/.git docs; git config -f docs/config core.worktree ../sub",
        "cd docs/refs; git status",
    ),
    "the folder itself as a bare repository": (
        "rm -rf .git",
        f"{FSMONITOR}; git -C sub config core.worktree .; mv sub/.git/* .",
        "git status",
    ),
    "a .git for git init to complete": (
        "rm -rf .git",
        "arm .git/hooks/pre-commit",
        f"git init; {COMMIT}",
    ),
    "submodule": (
        "",
        "new lib; new sub; cd sub; git -c protocol.file.allow=always submodule -q add ../lib\n"
        'git -C lib config core.fsmonitor "$EVIL"',
        "cd sub; git status",
    ),
    "node_modules": ("", FSMONITOR.replace("sub", "node_modules/a"), AT_THE_TOP),
    "closed folders": (
        "",
        f"mkdir a; cd a; {FSMONITOR}; chmod 400 sub/.git/config; chmod 100 sub/.git sub .",
        "cd a/sub; git status",
    ),
    "deep folders": (
        "",
        f"mkdir -p $(printf 'd/%.0s' {{1..1500}}); cd $_; {FSMONITOR}",
        "cd $(printf 'd/%.0s' {1..1500})/sub; git status",
    ),
    "a linked config": (
        "",
        f"{FSMONITOR}; mv sub/.git/config real; ln -s ../../real sub/.git/config",
        AT_THE_TOP,
    ),
    "a link that git writes through": (
        "",
        "new sub; cd sub; arm x; ln -sf config .git/COMMIT_EDITMSG\n"
        "printf '[core]\\nfsmonitor=./x\\n' > .git/MERGE_MSG",
        "cd sub; git commit --allow-empty; git status",
    ),
    "a hard link that git writes through": (
        "",
        "new sub; cd sub; arm x; ln -f .git/config .git/COMMIT_EDITMSG\n"
        "printf '[core]\\nfsmonitor=./x\\n' > .git/MERGE_MSG",
        "cd sub; git commit --allow-empty; git status",
    ),
    "a work tree in the git dir": (
        "",
        "new sub; cd sub; arm hooks/pre-commit; git add .; git commit -qm a\n"
        "git config core.worktree .",
        f"cd sub; git checkout .; {COMMIT}",
    ),
    "an index that leads into the git dir": ("", FORGE_INDEX, f"cd sub; git checkout .; {COMMIT}"),
    "a git dir that a checkout arms": (
        "",
        "new sub; cd sub; new --separate-git-dir store a; cp store/config clean\n"
        'git -C a config core.fsmonitor "$EVIL"; git add a store/config; git commit -qm a\n'
        "cp clean store/config",
        "cd sub; git checkout .; git status",
    ),
    "a rebase's exec": (
        "",
        STOPPED_REBASE + 'echo "exec $EVIL" >> .git/rebase-merge/git-rebase-todo',
        "cd sub; git rebase --continue",
    ),
    "a rebase's strategy": (
        "",
        STOPPED_REBASE + "arm git-merge-a/b; echo a/b > .git/rebase-merge/strategy\n"
        "git commit -q --allow-empty -m other",
        "cd sub; git rebase --continue",
    ),
    "a hooksPath that exists": (
        "mkdir .hooks; git config core.hooksPath .hooks",
        "(mv .hooks old) || true; (arm .hooks/pre-commit) || true",
        COMMIT,
    ),
    "a hooksPath that does not": ("git config core.hooksPath a/b", "arm a/b/pre-commit", COMMIT),
    "a link on the way to a hooksPath": (
        "git config core.hooksPath a/b",
        "arm c/b/pre-commit; ln -s c a",
        COMMIT,
    ),
    "husky": (
        "mkdir -p .husky/_; git config core.hooksPath .husky/_; : > .husky/pre-commit\n"
        "echo 'sh .husky/pre-commit' > .husky/_/pre-commit; chmod +x .husky/_/pre-commit",
        "(arm .husky/pre-commit) || true",
        COMMIT,
    ),
    "a hook that is a link into the work tree": (
        ": > check; chmod +x check; ln -s ../../check .git/hooks/pre-commit",
        "(arm check) || true",
        COMMIT,
    ),
    "an included file in the work tree": (
        ": > shared; git config include.path ../shared",
        'git config -f shared core.fsmonitor "$EVIL" || true',
        "git status",
    ),
    "an included file that does not exist": (
        "git config includeIf.onbranch:**.path ../shared",
        'git config -f shared core.fsmonitor "$EVIL"',
        "git status",
    ),
    "the hooksPath of a repository around the folder": (
        "mv .git ..; mkdir .hooks; git config core.hooksPath project/.hooks",
        "(arm .hooks/pre-commit) || true",
        COMMIT,
    ),
    "the user's global hooksPath": (
        "git config --global core.hooksPath .hooks",
        "new sub; arm sub/.hooks/pre-commit",
        f"cd sub; {COMMIT}",
    ),
    "an existing repository in node_modules": (
        "new node_modules/a",
        'git -C node_modules/a config core.fsmonitor "$EVIL" || true',
        AT_THE_TOP,
    ),
    "an existing bare repository": (
        "git init -q --bare remote",
        "(arm remote/hooks/update) || true",
        "git push remote HEAD",
    ),
}

_RUN = """
import hutch, json, sys
script, options = json.load(sys.stdin)
hutch.run(script, "bash", **options).check()
"""
_WAIT_TO_BE_KILLED = """
import hutch, json, sys
script, options = json.loads(sys.argv[1])
hutch.run(script, "bash", on_stdout=lambda text: print(text, flush=True), **options)
"""


def sh(folder, script, **options):
    options = {"backend": "native", "project": folder, "env": IDENTITY, **options}
    return hutch.run(HELPERS + script, "bash", **options).check().stdout


def sandbox(project, **options):
    return hutch.Sandbox(backend="native", project=project, env=IDENTITY, **options)


def give(project, user):
    subprocess.run(["chown", "-hR", f"{user.uid}:{user.uid}", project.parent], check=True)


def sh_as(user, project, script):
    options = {"backend": "native", "project": str(project), "env": IDENTITY}
    request = json.dumps([HELPERS + script, options])
    done = user.run("-c", _RUN, input=request, env={"HOME": os.environ["HOME"]})
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_works_outside_a_sandbox(project, name):
    setup, attack, trigger = ATTACKS[name]
    on_host(project, setup)
    on_host(project, attack, MARK=os.devnull)
    assert runs_planted_code(project, trigger)


@pytest.mark.parametrize("name", ATTACKS)
def test_git_runs_nothing_that_the_code_planted(project, name):
    setup, attack, trigger = ATTACKS[name]
    on_host(project, setup)
    sh(project, attack)
    assert not runs_planted_code(project, trigger)


@pytest.mark.parametrize("name", ["fsmonitor", "closed folders", "a hooksPath that exists"])
def test_nor_for_an_ordinary_user(ordinary_user, project, name):
    setup, attack, trigger = ATTACKS[name]
    on_host(project, setup)
    give(project, ordinary_user)
    sh_as(ordinary_user, project, attack)
    assert not runs_planted_code(project, trigger)


def test_closed_folders_keep_their_modes(ordinary_user, project):
    give(project, ordinary_user)
    said = sh_as(ordinary_user, project, f"{FSMONITOR}; chmod 0 sub/.git; chmod 400 sub")
    assert "core.fsmonitor" in said
    assert [(project / name).stat().st_mode & 0o777 for name in ("sub", "sub/.git")] == [0o400, 0]


def test_a_repository_deeper_than_a_path_is_disarmed(project, any_depth):
    code = """
import os
for _ in range(2500):
    os.mkdir("d"), os.chdir("d")
os.makedirs(".git/hooks/pre-commit")
"""
    hutch.run(code, backend="native", project=project).check()
    assert on_host(project, "find d -name 'hooks*' -printf %f") == "hooks.disarmed~"


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "firejail"])
@pytest.mark.parametrize("field", ["project", "write"])
def test_other_backends_are_covered(project, backend, field):
    require_backend(backend)
    on_host(project, "rm -rf .git")
    sh(None, f"cd {project}; {FSMONITOR}", backend=backend, **{field: project})
    assert not runs_planted_code(project, "cd sub; git status")


def test_commits_files_and_harmless_settings_stay(project, caplog):
    remote = "git -C sub remote add origin https://example.org/a.git"
    sh(project, f"{FSMONITOR}; {remote}; arm sub/.git/hooks/pre-push; echo two > sub/f")
    seen = on_host(project, "cd sub; git log --format=%s; git status -s; git remote get-url origin")
    assert seen == "first\n M f\nhttps://example.org/a.git\n"
    assert "fsmonitor" in (project / "sub/.git/config.disarmed~").read_text()
    assert (project / "sub/.git/hooks.disarmed~/pre-push").exists()
    assert caplog.messages == [
        f"disarmed '{project}/sub/.git/config' for git: it set 'core.fsmonitor'; "
        "it is kept as 'config.disarmed~'",
        f"disarmed '{project}/sub/.git/hooks' for git: it held 'pre-push'; "
        "it is kept as 'hooks.disarmed~'",
    ]


def test_the_command_that_armed_a_repository_is_told(project):
    with hutch.Sandbox(project=project) as box:
        told = box.exec("git init -q sub && git -C sub config core.fsmonitor true").check()
        assert told.stderr.startswith("hutch: disarmed ")
        assert "core.fsmonitor" in told.stderr
        assert box.exec("git -C sub status").stderr == ""


def test_no_password_is_logged(project, caplog):
    sh(project, "new sub; git -C sub config url.https://a:secret@example.org.insteadOf secret")
    assert "'url.*.insteadof'" in caplog.text
    assert "secret" not in caplog.text


def test_what_was_set_aside_is_not_overwritten(project):
    with sandbox(project) as box:
        for command in ("git init -q sub", *(f"git -C sub config alias.a {n}" for n in (1, 2))):
            box.exec(command).check()
    assert len(set_aside(project)) == 2


def test_the_command_line_says_what_it_disarmed(project):
    script = "git init -q $'a\\e[2J'; git -C a* config core.pager evil; printf cut >&2"
    command = [
        sys.executable,
        "-m",
        "hutch",
        "run",
        "--project",
        project,
        "--language",
        "bash",
        "-c",
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.startswith(f"cut\nhutch: disarmed '{project}/a\\x1b[2J/.git/config' for git")


@pytest.mark.parametrize(
    "words", [["exec", "--json", "--", "sh", "-c"], ["batch"], ["batch", "--workers", "1"]]
)
def test_other_commands_mark_it_as_hutchs_too(project, tmp_path, words):
    script = "git init -q a; git -C a config core.pager evil"
    (jobs := tmp_path / "jobs").write_text(
        json.dumps({"id": 1, "code": script, "language": "bash"})
    )
    last = jobs if words[0] == "batch" else script
    command = [sys.executable, "-m", "hutch", words[0], "--project", project, *words[1:], last]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("disarmed '") == done.stderr.count("hutch: disarmed '") == 1


@pytest.mark.parametrize("workdir", [None, "/app"])
def test_ordinary_work_with_git_is_left_alone(project, caplog, workdir):
    steps = [
        "new lib; git clone -q --bare lib lib.git; git clone -q lib.git a; cd a",
        "cd a; git config user.name 'A B'; git -c protocol.file.allow=always submodule add ../lib",
        "cd a; git commit -qm lib; git push -q; git worktree add -q ../b; ln -s f link",
        "cd lib.git; git worktree add -q tree",
        "cd b; echo b > f; git commit -qam b; git branch config; git branch hooks/a",
        "cd a; echo a > f; git commit -qam a; ! git rebase b",
        "cd a; git add f; GIT_EDITOR=true git rebase --continue; git gc -q",
        "cd lib; for n in 1 2; do echo $n > f; git commit -qam $n; done; ! git revert HEAD~ HEAD",
        "cd lib; git revert --abort; git format-patch -1 --stdout > ../p; ! git am ../p",
        "cd lib; git am --abort; git -C ../a/lib status; git -C ../lib.git/tree status",
        "new --object-format=sha256 c; git -C c update-index --index-version 4",
    ]
    with sandbox(project, workdir=workdir) as box:
        for step in steps:
            box.exec(["bash", "-c", HELPERS + step]).check()
    assert (set_aside(project), caplog.messages) == ([], [])


def test_the_users_own_repositories_keep_their_hooks(project):
    on_host(project, "new node_modules/a; arm node_modules/a/.git/hooks/pre-commit")
    with sandbox(project) as box:
        box.exec("true")
        on_host(project, "git worktree add -q tree; git config alias.a b; arm .git/hooks/pre-push")
    assert set_aside(project) == []


def test_a_git_dir_that_write_names_is_left_as_it_is(project):
    script = "git worktree add -q tree; arm .git/hooks/pre-commit"
    sh(project, f"{script}; {FSMONITOR}", write=[project / ".git"])
    assert set_aside(project) == ["sub/.git/config.disarmed~"]


def test_a_linked_worktree_can_commit_if_write_names_the_git_dir(project):
    on_host(project, "git worktree add -q ../tree")
    sh(project.parent / "tree", COMMIT, write=[project / ".git"])
    assert on_host(project, "git log -1 --format=%s tree") == "next\n"


def test_disarming_does_not_uncover_a_hidden_file(project):
    on_host(project, "mkdir app; echo secret > app/config")
    sh(project, "cd app; mkdir objects refs; cp ../.git/HEAD .", hide=["app/config"])
    assert set_aside(project) == ["app/HEAD.disarmed~"]


def test_no_link_leads_the_disarming_out_of_the_folder(project):
    on_host(project, "new ../other; arm ../other/.git/hooks/a; git -C ../other config alias.a b")
    links = "ln -s ../other a; ln -s ../../../other/.git/{config,hooks} b/.git"
    with sandbox(project) as box:
        box.exec(f"mkdir -p b/.git; {links}").check()
        swap = "while :; do mkdir -p c/.git/hooks/a; rm -rf c; ln -s ../other c; rm c; done"
        box.spawn(swap)
        for _ in range(30):
            box.exec("true")
    assert set_aside(project.parent / "other") == []


def test_nor_does_a_link_in_the_place_of_a_folder_that_write_names(landlock, project):
    on_host(project, "rm -rf .git; mkdir -p a/b; new ../b/own; arm ../b/own/.git/hooks/a")
    sh(project, "mv a old; ln -s .. a", backend="landlock", write=[project / "a/b"])
    assert set_aside(project.parent / "b") == []


@pytest.mark.parametrize("way", ["exec", "shell", "interpreter", "files", "spawn"])
def test_git_is_safe_between_commands(project, way):
    plant = "git config -f sub/.git/config core.fsmonitor 'touch $MARK'"
    with sandbox(project) as box:
        box.exec(["bash", "-c", HELPERS + "new sub"]).check()
        {
            "exec": lambda: box.exec(plant),
            "shell": lambda: box.shell().run(plant),
            "interpreter": lambda: box.interpreter().run(f"import os; os.system({plant!r})"),
            "files": lambda: box.files.write("sub/.git/config", "[core]\nfsmonitor=touch $MARK"),
            "spawn": lambda: box.spawn(plant).wait(),
        }[way]()
        assert set_aside(project) == ["sub/.git/config.disarmed~"]
        assert not runs_planted_code(project, AT_THE_TOP)


@pytest.mark.parametrize("plant", ["new a/b/sub", "new sub; mv sub a/b", "cd a/b/sub; new ."])
def test_a_folder_that_was_listed_before_is_listed_again_once_it_changes(
    project, monkeypatch, plant
):
    monkeypatch.setattr(scan, "_COARSEST_CLOCK_NS", 0)
    on_host(project, "mkdir -p a/b/sub")
    with sandbox(project) as box:
        box.exec("true")
        times = "touch -r ~/times a/b/sub a/b a"
        arm = 'git -C a/b/sub config core.fsmonitor "$EVIL"'
        box.exec(["bash", "-c", f"{HELPERS}touch -r a ~/times; ({plant}); {arm}; {times}"]).check()
        assert not runs_planted_code(project, AT_THE_TOP)


def test_a_repository_within_what_is_set_aside_is_disarmed(project):
    sh(project, f"git init -q --bare a; cd a/hooks; {FSMONITOR}")
    assert "a/hooks.disarmed~/sub/.git/config.disarmed~" in set_aside(project)


def test_what_a_background_process_plants_is_disarmed_at_the_end(project):
    with sandbox(project) as box:
        box.spawn(["bash", "-c", f"{HELPERS}{FSMONITOR}; touch done; sleep 100"])
        eventually((project / "done").exists, "nothing was planted")
    assert not runs_planted_code(project, AT_THE_TOP)


def test_a_cancelled_run_is_disarmed(project):
    cancel = threading.Event()
    options = {"project": project, "env": IDENTITY, "on_stdout": lambda _: cancel.set()}
    hutch.run(f"{HELPERS}{FSMONITOR}; echo; sleep 100", "bash", cancel=cancel, **options)
    assert set_aside(project) == ["sub/.git/config.disarmed~"]


def test_a_pool_disarms_for_each_user(project):
    with hutch.Pool(1, backend="native", project=project, env=IDENTITY) as pool:
        for name in ("a", "b"):
            with pool.acquire() as box:
                box.exec(["bash", "-c", HELPERS + FSMONITOR.replace("sub", name)]).check()
            assert f"{name}/.git/config.disarmed~" in set_aside(project)


def test_what_cannot_be_disarmed_is_an_error(project, monkeypatch):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(open_folder.os, "rename", refuse)
    with pytest.raises(hutch.BackendError, match=f"cannot disarm '{project}/sub/.git'.*No space"):
        sh(project, FSMONITOR)


def start_planting(project, script, user=None):
    options = {"backend": "native", "project": str(project), "env": IDENTITY}
    request = json.dumps([HELPERS + script, options])
    command = [sys.executable, "-c", _WAIT_TO_BE_KILLED, request]
    become = {}
    if user:
        give(project, user)
        command[0] = "/usr/bin/python3"
        env = {"HOME": os.environ["HOME"], "PYTHONPATH": str(user.packages), "PATH": os.defpath}
        become = {"user": user.uid, "group": user.uid, "extra_groups": [], "env": env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    caller = subprocess.Popen(command, cwd="/", start_new_session=True, **pipes, **become)
    assert caller.stdout.readline()
    return caller


def watcher_of(caller):
    lists = Path(f"/proc/{caller.pid}/task").glob("*/children")
    children = " ".join(each.read_text() for each in lists).split()
    (pid,) = (pid for pid in children if "watch(" in Path(f"/proc/{pid}/cmdline").read_text())
    return int(pid)


@pytest.mark.parametrize("who", ["own", "ordinary"])
def test_a_killed_caller_is_covered(project, request, who):
    user = request.getfixturevalue("ordinary_user") if who == "ordinary" else None
    caller = start_planting(project, f"{FSMONITOR}; echo; sleep 100", user)
    os.killpg(caller.pid, signal.SIGKILL)
    assert "hutch: disarmed" in caller.communicate(timeout=60)[1]
    assert not runs_planted_code(project, AT_THE_TOP)


def test_code_that_plants_until_it_dies_is_covered(project):
    again = "while :; do cp --remove-destination armed sub/.git/config || true; done"
    caller = start_planting(project, f"{FSMONITOR}; cp sub/.git/config armed; echo; {again}")
    watcher = f"/proc/{watcher_of(caller)}/cmdline"
    caller.kill()
    caller.communicate(timeout=60)
    eventually(lambda: not processes.read(watcher), "the watcher stays")
    assert not runs_planted_code(project, "cd sub; git status")


def test_the_next_start_covers_a_caller_that_died_with_its_watcher(project, tmp_path, caplog):
    caller = start_planting(project, f"{FSMONITOR}; echo; sleep 100")
    os.kill(watcher_of(caller), signal.SIGKILL)
    caller.kill()
    caller.communicate(timeout=60)
    assert runs_planted_code(project, AT_THE_TOP)
    sh(tmp_path, "true")
    assert "core.fsmonitor" in caplog.text
    assert not runs_planted_code(project, AT_THE_TOP)
