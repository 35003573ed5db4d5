"""Snapshots and forks of real sandboxes. The conformance checks have what all backends share."""

import asyncio
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from support_snapshots import archive, member

import hutch
from hutch._sandbox.snapshots import snapshot_file

pytestmark = pytest.mark.usefixtures("native")

LISTING = r"find . -mindepth 1 -printf '%p %y %m %n %l\n' | sort"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.tar"


def names(path):
    with tarfile.open(path) as tar:
        return [name.removeprefix("workspace/") for name in tar.getnames()[1:-1]]


def on_host(folder):
    """Any change below it, even one that is undone, alters this."""
    return {each: each.lstat().st_ctime_ns for each in (folder, *folder.rglob("*"))}


def test_version_1_still_opens(path):
    path.write_bytes(
        archive(
            member("bin", type=tarfile.DIRTYPE, mode=0o550, mtime=1000),
            member("bin/hello", b"#!/bin/sh\necho hi\n", mode=0o750, mtime=2000.25),
            member("again", type=tarfile.LNKTYPE, linkname="workspace/bin/hello"),
            member("shell", type=tarfile.SYMTYPE, linkname="/bin/sh", mtime=3000),
        )
    )
    with hutch.Sandbox(snapshot=path) as box:
        assert box.exec("./shell again").stdout == "hi\n"
        assert box.exec("stat -c '%n %a %.2Y' bin bin/hello shell; stat -c %h again").stdout == (
            "bin 550 1000.00\nbin/hello 750 2000.25\nshell 777 3000.00\n2\n"
        )


@pytest.mark.parametrize("name", ["state.tar", "STATE.TGZ"])
def test_awkward_workspace_moves_between_backends(landlock, tmp_path, name):
    with hutch.Sandbox(backend="native") as box:
        box.exec(r"""set -e
            mkdir -p closed/inner; echo secret > closed/inner/file; ln closed/inner/file twin
            touch $'bad\xff\nname' ./-rf suid; chmod 4755 suid; ln -s /nowhere out; mkfifo fifo
            chmod 0 twin; chmod 500 closed/inner; chmod 0 closed
        """).check()
        assert box.snapshot(tmp_path / name) == ["fifo"]
        assert box.files.stat("closed").mode == box.files.stat("twin").mode == 0
        box.exec("rm fifo; chmod u-s suid; chmod 700 closed").check()
        expected = box.exec(LISTING).check().stdout_bytes
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
    assert subprocess.run(["tar", "tf", tmp_path / name], capture_output=True).returncode == 0
    with hutch.Sandbox(backend="landlock", snapshot=tmp_path / name) as box:
        assert box.files.stat("closed").mode == 0
        assert box.exec(f"chmod 700 closed; {LISTING}").check().stdout_bytes == expected
        assert box.exec("chmod 400 twin; cat twin").stdout == "secret\n"


def test_files_go_on_top_and_a_reused_sandbox_starts_from_the_snapshot_again(path):
    path.write_bytes(archive(member("a", b"saved"), member("b", b"saved")))
    with hutch.Pool(1, reuse=True, snapshot=path, files={"b": "given"}) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                assert box.exec("cat a b; rm a b").stdout == "savedgiven"
        assert pool.stats().reused == 2


def test_link_in_an_archive_leads_nothing_into_a_host_folder(tmp_path, path):
    (shown := tmp_path / "shown").mkdir()
    link = member("link", type=tarfile.SYMTYPE, linkname="out")
    folder = member("out", type=tarfile.DIRTYPE, mode=0o777)
    before = on_host(shown)
    for members, cause in [
        ((link, member("link/planted")), "not in a folder"),
        ((link, member("link", type=tarfile.DIRTYPE), member("link/planted")), "twice"),
        ((folder, member("out/planted")), "shows the host's files"),
    ]:
        path.write_bytes(archive(*members))
        with pytest.raises(hutch.PolicyError, match=cause):
            hutch.Sandbox(snapshot=path, write={"out": shown}).start()
    assert on_host(shown) == before


def test_host_folder_in_the_workspace_is_shown_again_and_not_copied(tmp_path, path):
    (shown := tmp_path / "shown").mkdir()
    (shown / "table").write_text("rows")
    with hutch.Sandbox(read={"in/data": shown}, files={"own": "x"}) as box, box.fork() as copy:
        box.snapshot(path)
        assert copy.exec("cat own in/data/table").stdout == "xrows"
    assert names(path) == ["in", "own"]


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project" / ".git").mkdir(parents=True)
    (folder / "HEAD").write_text("ref")
    (folder.parent / "main.py").write_text("print(1)")
    (folder.parent / ".env").write_text("KEY=kept-out")
    return folder.parent


@pytest.mark.parametrize("how", ["project", "write"])
def test_project_is_copied_without_what_is_hidden_and_never_changed(project, path, how):
    options = {"project": project, "write": [project / ".git"]}
    options = options if how == "project" else {"write": {"/workspace": project}}
    with hutch.Sandbox(**options, hide=[".env"]) as box:
        before = on_host(project)
        box.snapshot(path)
        with box.fork() as copy:
            assert copy.exec("ls -A; cat .git/HEAD").stdout == ".git\nmain.py\nref"
            copy.exec(f"rm -r .git main.py; rm -r {project}/.git/HEAD")
            assert copy.files.list() == []
    assert on_host(project) == before
    assert names(path) == [".git", ".git/HEAD", "main.py"]


def test_snapshot_kept_in_the_project_does_not_hold_itself(project):
    with hutch.Sandbox(project=project) as box:
        for _ in range(2):
            box.snapshot(project / "state.tar")
    assert names(project / "state.tar") == [".env", ".git", ".git/HEAD", "main.py"]


@pytest.mark.parametrize("name", ["state.tar", "saved/kept", "real/saved/kept"])
def test_link_that_the_code_left_in_a_project_leads_no_snapshot_out(project, tmp_path, name):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("the caller's")
    with hutch.Sandbox(project=project) as box:
        box.exec(f"mkdir real; ln -s {outside} saved; cp -P saved real").check()
        box.exec(f"ln -s {outside}/kept state.tar").check()
        with pytest.raises(hutch.PathError, match="a link"):
            box.snapshot(project / name)
    assert [each.read_text() for each in outside.iterdir()] == ["the caller's"]


def test_folder_that_becomes_a_link_while_a_snapshot_is_saved_is_not_followed(project, tmp_path):
    (project / "saved").mkdir()
    (alias := tmp_path / "alias").symlink_to(project)  # the caller's own links are followed
    writer = snapshot_file.SnapshotWriter(str(alias / "saved/state.tar"), (), [str(project)])
    (project / "saved").rename(project / "moved")
    (project / "saved").symlink_to(tmp_path)
    Path(writer.temp_path).write_text("planted")
    writer.commit()
    assert names(project / "moved/state.tar") == [] and not (tmp_path / "state.tar").exists()


def test_project_larger_than_the_disk_needs_a_larger_one(project):
    (project / "large").write_bytes(bytes(3 * 2**20))
    with hutch.Sandbox(project=project, disk="2m") as box:
        with pytest.raises(hutch.FileTooLargeError, match="larger disk="):
            box.fork()
        with box.fork(disk="8m", id="roomy") as copy:
            assert (copy.id, copy.files.stat("large").size) == ("roomy", 3 * 2**20)


@pytest.mark.parametrize("fill", ["head -c 2M /dev/zero > a", "touch $(seq 1000)"])
def test_full_disk_can_be_forked(fill):
    with hutch.Sandbox(disk="1m") as box:
        assert box.exec(fill).status == "disk_limit"
        with box.fork() as copy:
            assert copy.exec("ls -s").stdout == box.exec("ls -s").stdout


def test_snapshot_is_never_opened_over_files_that_last(project, path):
    path.write_bytes(archive(member("main.py")))
    for options in (
        {"project": project},
        {"write": {"/workspace": project}},
        {"workspace": "kept"},
    ):
        with pytest.raises(hutch.PolicyError, match="both claim the workspace"):
            hutch.Sandbox(snapshot=path, **options)


def test_fork_keeps_the_options_but_not_the_id_the_processes_or_a_persistent_workspace():
    options = {"env": {"MODE": "x"}, "memory": "100m", "metadata": {"user": 1}, "workdir": "/app"}
    with hutch.Sandbox(id="first", workspace="forked", **options) as box:
        box.exec("echo one > file; sleep 99 &").check()
        with box.fork() as copy:
            assert copy.exec("echo $MODE $PWD; echo two >> file").stdout == "x /app\n"
            assert (copy.policy, copy.metadata) == (box.policy, box.metadata)
            assert copy.id != box.id
            assert copy.usage().processes == 0
        assert box.files.read_text("file") == "one\n"


def test_secret_is_in_no_snapshot_and_a_fork_has_its_placeholder(path):
    secrets = {"KEY": hutch.Secret("the-real-value", hosts=["api.example.test"])}
    with hutch.Sandbox(secrets=secrets) as box, box.fork() as copy:
        # Not across mounts: the interpreter may lie in /tmp.
        box.exec("env > env; find /tmp -xdev -type f -exec cat {} + > tmp").check()
        box.snapshot(path)
        assert copy.exec("echo -n $KEY").stdout not in ("", "the-real-value")
    assert b"KEY=" in path.read_bytes()
    assert b"BEGIN CERTIFICATE" in path.read_bytes()
    assert b"the-real-value" not in path.read_bytes()
    assert b"PRIVATE KEY" not in path.read_bytes()


def test_packages_of_a_snapshot_are_checked_like_any_others(path):
    path.write_bytes(archive(manifest=b'{"version": 1, "packages": ["b==1", "c==1"]}'))
    assert hutch.Sandbox(snapshot=path, packages=["a", "c==2"]).packages == ("a", "b==1", "c==2")
    path.write_bytes(archive(manifest=b'{"version": 1, "packages": ["-r/etc/passwd"]}'))
    with pytest.raises(hutch.PolicyError, match="must be a name from the index"):
        hutch.Sandbox(snapshot=path)


def test_failed_snapshot_leaves_the_old_one_and_no_litter(path):
    path.write_text("the old one")
    with hutch.Sandbox(files={"a": "first"}) as box:
        box.exec("head -c 3M /dev/zero > large").check()
        with pytest.raises(hutch.FileTooLargeError, match="more than 2m; raise max_size="):
            box.snapshot(path, max_size="2m")
        assert (os.listdir(path.parent), path.read_text()) == ([path.name], "the old one")
        box.exec("rm large").check()
        box.snapshot(path)
    assert names(path) == ["a"]


@pytest.mark.parametrize("step", ["take", "commit"])
def test_cancelled_snapshot_is_whole_or_absent(path, monkeypatch, step):
    real = getattr(snapshot_file.SnapshotWriter, step)

    async def main():
        def cancel_meanwhile(*arguments):
            loop.call_soon_threadsafe(saving.cancel)
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05), loop).result()
            real(*arguments)

        loop = asyncio.get_running_loop()
        monkeypatch.setattr(snapshot_file.SnapshotWriter, step, cancel_meanwhile)
        async with hutch.AsyncSandbox(files={"a": "x"}) as box:
            saving = asyncio.create_task(box.snapshot(path))
            await asyncio.wait([saving])
            assert saving.cancelled()
            assert (await box.exec("cat a")).stdout == "x"

    asyncio.run(main())
    kept = [names(each) for each in path.parent.iterdir()]
    assert kept == [["a"]] if step == "commit" else kept in ([], [["a"]])


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "not a plain file"), ("no/a.tar", "folder"), ("a.tar.xz", ".tar.gz")]
)
def test_bad_target_is_refused_before_anything_starts(tmp_path, name, cause):
    box = hutch.Sandbox()
    with pytest.raises(hutch.PolicyError, match=cause):
        box.snapshot(tmp_path / name)
    assert box.backend is None


def test_source_that_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for name in ("fifo", ".", "missing"):
        with pytest.raises(hutch.PolicyError, match="snapshot"):
            hutch.Sandbox(snapshot=tmp_path / name)
