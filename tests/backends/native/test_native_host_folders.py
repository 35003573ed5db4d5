"""`read`, `write`, `hide`, `workdir` and `project`."""

import os
import shlex
import socket
import stat
import subprocess

import pytest
from native_callers import need, need_root, output, put, sh

import hutch
from hutch._launch.forked.forked_guest import chown_tree

pytest_plugins = ["native_callers"]
pytestmark = pytest.mark.usefixtures("native")


def git(folder, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.run([need("git"), *identity, "-C", folder, *args], check=True, capture_output=True)


def repository(folder):
    put(folder, {"a.txt": "one\n"})
    for command in ("init", "add .", "commit -m first"):
        git(folder, *command.split())
    return folder


def succeeding(caller, commands, **options):
    """Those of the commands that work."""
    lines = [f"if ({each}) >/dev/null 2>&1; then echo {shlex.quote(each)}; fi" for each in commands]
    return caller.sh("\n".join(lines), **options).splitlines()


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_read_shows_a_private_folder_and_refuses_changes(caller):
    data = put(caller.folder, {"a": "text"})
    (data / "a").chmod(0o600)
    commands = ["cat /d/a", "echo >> /d/a", "touch /d/b", "rm /d/a", "chmod 777 /d/a", "ln /d/a b"]
    assert succeeding(caller, commands, read={"/d": data}) == ["cat /d/a"]


def test_no_lease_on_a_shown_file_can_stall_the_host(folder):
    code = "from fcntl import *; fcntl(open('/d/a'), F_SETLEASE, F_RDLCK)"
    assert "PermissionError" in hutch.run(code, read={"/d": put(folder, {"a": ""})}).stderr


def test_a_workspace_changes_owner_without_following_its_links(folder):
    need_root()
    put(folder, {"outside": "", "workspace/a": ""})
    (folder / "workspace/link").symlink_to(folder / "outside")
    chown_tree(str(folder / "workspace"), 4321, 4322)
    assert [(folder / name).stat().st_uid for name in ("workspace/a", "outside")] == [4321, 0]


def test_new_files_belong_to_the_caller_and_hutch_leaves_none(caller):
    caller.sh("mkdir d; echo hi > d/f", project=caller.folder, hide=[".env"], disk="1g")
    assert names(caller.folder) == ["d", "d/f"]
    assert {path.stat().st_uid for path in caller.folder.rglob("*")} == {caller.uid}


@pytest.mark.parametrize("security", [None, {"seccomp_profile": "unconfined", "user": "root"}])
def test_new_files_carry_no_setuid_bit(caller, security):
    script = """
        touch a b; chmod u+s a; chmod g+s b; install -m 6755 a c
        python -c 'import os; os.open("d", os.O_CREAT, 0o6755)'; true
    """
    caller.sh(script, project=caller.folder, security=security)
    modes = [path.stat().st_mode for path in caller.folder.iterdir()]
    assert len(modes) >= 2
    assert not any(mode & (stat.S_ISUID | stat.S_ISGID) for mode in modes)


def test_single_files_are_shown_without_their_neighbours(caller):
    folder = put(caller.folder, {"in": "text\n", "out": "", "other": ""})
    script = f"cd {folder}; cat in > out; ! echo >> in && ls"
    assert caller.sh(script, read=[folder / "in"], write=[folder / "out"]) == "in\nout\n"
    assert (folder / "out").read_text() == "text\n"


def test_a_relative_place_lies_in_the_workspace(folder):
    assert sh("cat data/in/a", read={"data/in": put(folder, {"a": "text"})}) == "text"


def test_the_innermost_path_decides(caller):
    top = put(caller.folder, {"ro/rw/a": "", "ro-too/a": ""})
    commands = [f"touch {top}/{place}/new" for place in (".", "ro-too", "ro/rw", "ro")]
    assert (
        succeeding(caller, commands, write=[top, top / "ro/rw"], read=[top / "ro"]) == commands[:3]
    )


def test_a_read_only_path_cannot_be_swapped_by_moving_its_parent(caller):
    top = put(caller.folder, {"a/conf": ""})
    assert succeeding(caller, ["mv a b"], project=top, read=[top / "a/conf"]) == []


@pytest.mark.parametrize("name", ["a b", "a,b:c", "a\nb", "a\\040b", "[é]*", "-x", "\udcff"])
def test_any_name_can_be_shown_and_hidden(folder, name):
    top = put(folder / name, {name: "secret", "plain": "text"})
    code = "import sys; print(open('plain').read(), repr(open(sys.argv[1]).read()))"
    assert output(code, project=top, hide=[name], args=[name]) == "text ''\n"


def test_a_link_in_a_shown_folder_does_not_lead_out(caller):
    top = put(caller.folder, {"secret": "", "shown/a": ""})
    (top / "shown/link").symlink_to(top / "secret")
    assert succeeding(caller, ["cat link", "cat ../secret"], project=top / "shown") == []


def test_a_shown_path_may_be_a_link(folder):
    (folder / "link").symlink_to(put(folder / "real", {"a": "text"}))
    assert sh(f"cat {folder}/link/a", read=[folder / "link"]) == "text"


def test_a_socket_stays_usable_under_read(folder):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(folder / "socket"))
        server.listen()
        output("from socket import *; socket(AF_UNIX).connect('/d/socket')", read={"/d": folder})


def test_host_submounts_are_restricted_and_later_ones_stay_out(own_caller):
    need_root()
    program = """
        def mount(name):
            subprocess.run(["mount", "--bind", "source", f"top/{name}"], check=True)
        subprocess.run(["mount", "--make-rshared", "/"], check=True)
        mount("early")
        with hutch.Sandbox(read={"/d": "top"}) as box:
            mount("late")
            script = "ls /d/early; ls /d/late; touch /d/early/b; grep /d/early /proc/self/mounts"
            print(box.exec(script).stdout)
    """
    top = put(own_caller.folder, {"source/a": "", "top/early/.keep": "", "top/late/.keep": ""})
    private = [need("unshare"), "--mount", "--propagation=private"]
    listed, _, _, _, flags, *_ = own_caller.do(program, through=private).split()
    assert listed == "a"
    assert {"ro", "nosuid", "nodev"} <= set(flags.split(","))
    assert names(top / "source") == ["a"]


def test_root_works_in_another_users_folder_as_that_user(folder):
    need_root()
    put(folder, {"theirs": "text", "roots": "secret"})
    for path in (folder, folder / "theirs"):
        os.chown(path, 4321, 4322)
    for path in folder.iterdir():
        path.chmod(0o600)
    assert sh("cat theirs roots; touch new", project=folder) == "text"
    assert ((folder / "new").stat().st_uid, (folder / "new").stat().st_gid) == (4321, 4322)


@pytest.mark.parametrize("field", ["read", "write", "project"])
def test_a_misspelled_path_gets_the_nearest_spelling(folder, field):
    (folder / "dataset").mkdir()
    with pytest.raises(hutch.PolicyError, match=f"did you mean '{folder}/dataset'"):
        output("", **{field: folder / "datset"})


@pytest.mark.parametrize("inside", ["/proc", "/dev/shm", "/run", "/usr/bin/new", "/usr", "/sys"])
def test_a_place_that_the_sandbox_needs_is_refused(folder, inside):
    with pytest.raises(hutch.PolicyError):
        output("", write={inside: folder})
    assert names(folder) == []


def test_no_mount_point_is_made_in_a_host_folder(folder):
    put(folder, {"outer/a": "", "inner/a": ""})
    for options in ({"read": {"/o/new": folder / "inner"}}, {"workdir": "/o/new"}):
        with pytest.raises(hutch.PolicyError, match="outer/new"):
            output("", write={"/o": folder / "outer"}, **options)
    assert names(folder / "outer") == ["a"]


def test_a_place_behind_a_link_in_a_host_folder_is_refused(folder):
    put(folder, {"top/a": "", "elsewhere/a": ""})
    (folder / "top/out").symlink_to(folder / "elsewhere")
    with pytest.raises(hutch.PolicyError, match="through a link"):
        output("", write=[folder / "top", folder / "top/out"])


@pytest.mark.parametrize("workdir", ["/app", "/tmp/a b", "/home/sandbox", "/opt/x/y", "/var/tmp/w"])
def test_workdir_is_writable_and_counted(workdir):
    script = "pwd; echo > a && ! head -c 8M /dev/zero > big"
    assert sh(script, workdir=workdir, disk="4m") == f"{workdir}\n"


@pytest.mark.parametrize(
    "workdir", ["/usr", "/usr/bin/x", "/proc/x", "/etc", "/sbin", "/run/hutch"]
)
def test_workdir_cannot_be_a_system_folder(workdir):
    with pytest.raises(hutch.PolicyError, match="workdir"):
        output("", workdir=workdir)


def test_var_tmp_is_writable_beside_a_host_folder(folder):
    sh("touch /var/tmp/a; test -e /tmp/a", read=[folder])


def test_a_project_can_be_shown_at_another_workdir(folder):
    assert sh("pwd; ls", project=put(folder, {"a": ""}), workdir="/app") == "/app\na\n"


TAMPERING = [
    *("grep secret .env", "echo x > .env", "mv .env moved", "rm .env", "ln -L .env linked"),
    *("echo x > new && mv new .env", "chmod 600 .env", "grep -r secret ."),
]


def test_a_hidden_file_cannot_be_read_moved_or_replaced(caller):
    top = put(caller.folder, {".env": "secret"})
    assert succeeding(caller, TAMPERING, project=top, hide=[".env"]) == []
    assert (top / ".env").read_text() == "secret"


@pytest.mark.parametrize("target", ["conf/real", "../outside"])
def test_a_hidden_link_and_its_target_are_guarded(caller, target):
    top = put(caller.folder / "project", {target: "secret"})
    (top / ".env").symlink_to(target)
    commands = [each for each in [*TAMPERING, "mv conf moved"] if each != "echo x > .env"]
    assert succeeding(caller, commands, project=top, hide=[".env"]) == []
    assert (top / ".env").read_text() == "secret"


def test_folders_globs_and_absolute_paths_are_hidden(folder):
    put(folder, dict.fromkeys(["keys/a", "x/y/.env", ".env", "x/a.pem", "abs", "seen"], "secret"))
    hide = ["keys", "**/.env", "*/*.pem", folder / "abs", "absent"]
    assert sh("grep -rl secret .", project=folder, hide=hide) == "./seen\n"


def test_a_hidden_file_is_hidden_by_every_route(folder):
    put(folder, {"keys/a": "secret"})
    read = {"/one": folder, "/two": folder / "keys", "/three": folder / "keys/a"}
    assert sh("grep -rl secret /one /two /three; true", read=read, hide=["keys"]) == ""


@pytest.mark.parametrize("pattern", ["conf/key", "**/key", "c*/k*"])
@pytest.mark.parametrize(
    "trick", ["mv conf moved", "chmod 0 conf", "chmod 400 conf", "chmod 100 conf"]
)
def test_one_sandbox_cannot_uncover_a_file_for_the_next(ordinary_caller, trick, pattern):
    options = {"project": put(ordinary_caller.folder, {"conf/key": "secret"}), "hide": [pattern]}
    ordinary_caller.run(trick, "bash", **options)
    assert ordinary_caller.sh("chmod 700 *; cat */key; true", **options) == ""


def test_files_can_still_be_renamed_past_a_hidden_one(caller):
    top = put(caller.folder, {"conf/key": "", "a": ""})
    caller.output("import os; os.rename('a', 'conf/a')", project=top, hide=["conf/key"])


def test_what_a_sandbox_leaves_does_not_stall_the_next(folder):
    code = """
        import os
        for name in "abc":
            os.symlink(".", name)
        os.mkdir("odd"), os.mkfifo("odd/.git")
        for _ in range(1500):
            os.mkdir("d"), os.chdir("d")
    """
    output(code, project=folder)
    output("", project=folder, hide=["**/.env"])


def test_git_reads_the_project(caller):
    top = repository(caller.folder)
    script = "set -e; echo two > a.txt; git status --short; git diff | tail -1; git log --format=%s"
    assert caller.sh(script, project=top) == " M a.txt\n+two\nfirst\n"


@pytest.mark.parametrize("place", [".", "vendor/lib"])
def test_a_repository_cannot_be_changed_or_swapped(caller, place):
    repository(caller.folder / place)
    commands = [
        f"touch {place}/.git/{name}" for name in ("config", "hooks/pre-commit", "commondir")
    ]
    commands += [f"mv {place}/.git old", "mv vendor/lib old", "mv vendor old"]
    assert succeeding(caller, commands, project=caller.folder) == []


def test_one_sandbox_cannot_unprotect_a_repository_for_the_next(ordinary_caller):
    top = ordinary_caller.folder
    repository(top / "vendor/lib")
    ordinary_caller.sh("chmod 0 vendor", project=top)
    command = "chmod 700 vendor; touch vendor/lib/.git/config"
    assert succeeding(ordinary_caller, [command], project=top) == []


def test_a_git_folder_that_is_kept_apart_is_protected(folder):
    git(folder, "init", "--separate-git-dir", folder / "store", "tree")
    assert sh("touch store/config || echo refused", project=folder) == "refused\n"


def test_write_can_name_the_repository(caller):
    top = repository(caller.folder)
    script = "git -c user.name=A -c user.email=a@example.org commit -q --allow-empty -m second"
    caller.sh(script, project=top, write=[top / ".git"])


def test_a_linked_worktree_has_its_history_and_nothing_else(caller):
    main, linked = repository(caller.folder / "main"), caller.folder / "linked"
    git(main, "worktree", "add", linked)
    working = ["git status", "git log", "git diff"]
    failing = [f"cat {main}/a.txt", f"touch {main}/.git/config", "echo > .git", "rm .git"]
    assert succeeding(caller, working + failing, project=linked) == working


def test_a_forged_worktree_pointer_shows_nothing(folder):
    main = repository(folder / "main")
    git(main, "worktree", "add", folder / "linked")
    forged = put(folder / "forged", {".git": (folder / "linked/.git").read_text()})
    sh(f"test ! -e {main}", project=forged)


def test_node_modules_are_found(folder):
    need("node")
    tool = "#!/usr/bin/env node\nconsole.log(require('answer'))"
    put(folder / "node_modules", {"answer/index.js": "module.exports = 42", ".bin/tool": tool})
    (folder / "node_modules/.bin/tool").chmod(0o755)
    assert sh("tool", project=folder) == "42\n"
    assert output("console.log(require('answer'))", "node", project=folder) == "42\n"
