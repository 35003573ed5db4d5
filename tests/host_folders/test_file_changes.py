"""A change through `files` searches the project only if it could arm a repository."""

import pytest
from support_git import HELPERS, IDENTITY, on_host, set_aside
from support_needs import require_backend

import hutch
from hutch._host_folders.git_guard import disarm

pytestmark = pytest.mark.usefixtures("native")

ARMED = "[core]\nfsmonitor = touch $MARK\n"
CONFIG = "sub/.git/config.disarmed~"
POINTER = "new sub; mkdir -p a/b; echo 'gitdir: ../../sub/.git' > a/b/.git"

# What a command prepares, the change, and what must then have been set aside.
CHANGES = {
    "a config": ("new sub", lambda files: files.write("sub/.git/config", ARMED), CONFIG),
    "under a folder": ("new sub", lambda f: f.under("sub").write(".git/config", ARMED), CONFIG),
    "through dots": ("new sub; mkdir a", lambda f: f.write("a/../sub/.git/config", ARMED), CONFIG),
    "through a link": ("new sub; ln -s sub/.git a", lambda f: f.write("a/config", ARMED), CONFIG),
    "to a link": ("new sub; ln -s sub/.git/config a", lambda f: f.write("a", ARMED), CONFIG),
    "through a link outside": (
        "new sub; ln -s $PWD/sub/.git /tmp/a",
        lambda files: files.under("/").write("tmp/a/config", ARMED),
        CONFIG,
    ),
    "a git dir with no HEAD": ("", lambda files: files.write("sub/.git/config", ARMED), CONFIG),
    "a bare repository": (
        "git init -q --bare a",
        lambda files: files.write("a/hooks/update", "", mode=0o755),
        "a/hooks.disarmed~",
    ),
    "the last part of a bare repository": (
        "git init -q --bare a; rm -r a/refs; arm a/hooks/update",
        lambda files: files.mkdir("a/refs"),
        "a/hooks.disarmed~",
    ),
    "a .git file": ("", lambda files: files.write("a/.git", "gitdir: /"), "a/.git.disarmed~"),
    "a missing hooksPath": ("", lambda f: f.write("ci/hooks/pre-push", ""), "ci/hooks.disarmed~"),
    "a move above it": ("arm a/hooks/b", lambda f: f.move("a", "ci"), "ci/hooks.disarmed~"),
    "a move to .git": (
        f"mkdir a; echo '{ARMED}' > a/config",
        lambda files: files.move("a", "sub/.git"),
        CONFIG,
    ),
    "a moved pointer": (POINTER, lambda files: files.move("a", "c/a"), "c/a/b/.git.disarmed~"),
    "a removed target": (POINTER, lambda files: files.remove("sub"), "a/b/.git.disarmed~"),
    "a move through a link that it moves": (
        f"{POINTER}; ln -s .. a/up",
        lambda files: files.move("a/up/a", "c/a"),
        "c/a/b/.git.disarmed~",
    ),
}


@pytest.fixture
def searches(monkeypatch):
    seen, scan = [], disarm.scan
    monkeypatch.setattr(disarm, "scan", lambda top: seen.append(top) or scan(top))
    return seen


def prepare(box, script):
    box.exec(["bash", "-c", HELPERS + script], env=IDENTITY).check()


@pytest.mark.parametrize("workdir", [None, "/app"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_arms_a_repository_is_disarmed(project, name, workdir):
    script, change, expected = CHANGES[name]
    on_host(project, "git config core.hooksPath ci/hooks")
    with hutch.Sandbox(backend="native", project=project, workdir=workdir) as box:
        prepare(box, script)
        assert set_aside(project) == []
        change(box.files)
        assert set_aside(project) == [expected]


def test_so_is_an_uploaded_repository(project, tmp_path):
    on_host(tmp_path, "new sub; git -C sub config core.pager evil")
    with hutch.Sandbox(backend="native", project=project) as box:
        box.files.upload(tmp_path)
        assert set_aside(project) == [CONFIG]


def test_so_is_a_write_to_a_mount_that_the_code_moved(project):
    with hutch.Sandbox(backend="native", write={"a/out": project}) as box:
        prepare(box, "new a/out/sub; mv a b")
        box.files.write("b/out/sub/.git/config", ARMED)
        assert set_aside(project) == [CONFIG]


def test_so_is_a_folder_that_comes_from_the_sandboxs_own(landlock, project):
    on_host(project, "rm -rf .git")
    with hutch.Sandbox(backend="landlock", write=project) as box:
        prepare(box, "new a/sub; git -C a/sub config core.pager evil")
        box.files.under("/").move(f"{box.workdir}/a", f"{project}/a")
        assert set_aside(project) == [f"a/{CONFIG}"]


@pytest.mark.parametrize("backend", ["native", "bubblewrap", "landlock"])
@pytest.mark.parametrize("field", ["project", "write"])
def test_other_changes_search_nothing(project, tmp_path, searches, backend, field):
    require_backend(backend)
    on_host(project, "rm -rf .git" if backend == "landlock" else "")
    on_host(tmp_path, "mkdir -p objects refs; touch objects/a refs/b")
    with hutch.Sandbox(backend=backend, **{field: project}) as box:
        prepare(box, f"new {project}/sub")
        assert searches
        searches.clear()
        for files in (box.files, box.files.under(f"{project}/sub")):
            files.write("a/b/config", ARMED)
            files.mkdir("a/hooks")
            files.move("a", "c")
            files.upload(tmp_path, "c")
            files.remove("c")
            with pytest.raises(FileNotFoundError):
                files.remove("c")
        assert searches == []
