import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hutch
from hutch import workspaces
from hutch._backends import registry
from hutch._cli import main

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path / "home"))
    # An engine's workspaces are the whole machine's, and these tests count what they see.
    monkeypatch.setattr(registry, "registered", lambda: {"native": ""})
    return tmp_path / "home" / "workspaces"


def fill(command, name="notes", **options):
    with hutch.Sandbox(workspace=name, **options) as box:
        return box.exec(command).check().stdout


def names():
    return [each.name for each in workspaces.list()]


def python(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", f"import hutch, os, sys\n{code}"], **pipes)


def test_files_outlast_the_sandbox_and_stay_apart():
    fill("echo one > a; echo gone > ${TMPDIR:-/tmp}/b; echo gone > ~/c")
    assert fill("ls -A", "other") == ""
    assert fill("cat a; ls -A; test ! -e ${TMPDIR:-/tmp}/b && test ! -e ~/c") == "one\na\n"
    for _ in range(3):
        assert hutch.run("print(open('a').read())", workspace="notes").stdout == "one\n\n"


def test_the_manifest_is_out_of_the_codes_reach(store):
    assert "manifest" not in fill("ls -A . ..")
    assert json.loads((store / "notes/manifest.json").read_text())["version"] == 1
    assert store.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/b", "-rf", "a\n", "a\0", "x" * 129, 7])
def test_a_bad_name_is_refused_at_once(name, tmp_path):
    for use in (
        lambda: hutch.Sandbox(workspace=name),
        lambda: workspaces.remove(name),
        lambda: workspaces.export(name, tmp_path / "out.tar"),
    ):
        with pytest.raises(hutch.PolicyError, match="must be"):
            use()


def test_an_unknown_name_gets_the_nearest_and_makes_nothing(tmp_path):
    fill("true")
    with pytest.raises(hutch.PolicyError, match="did you mean 'notes'"):
        workspaces.remove("ntoes")
    with pytest.raises(hutch.PolicyError, match="did you mean 'notes'"):
        workspaces.export("note", tmp_path / "out.tar")
    assert (names(), os.listdir(tmp_path)) == (["notes"], ["home"])


def test_a_newer_layout_is_refused_and_untouched(store, tmp_path):
    fill("echo one > a")
    (store / "notes/manifest.json").write_text('{"version": 2}')
    for use in (
        lambda: fill("rm a"),
        lambda: workspaces.remove("notes"),
        lambda: workspaces.export("notes", tmp_path / "out.tar"),
    ):
        with pytest.raises(hutch.BackendError, match=r"version 2.*upgrade hutch"):
            use()
    assert (store / "notes/manifest.json").read_text() == '{"version": 2}'
    assert (store / "notes/files/a").read_text() == "one\n"
    assert workspaces.list() == [workspaces.WorkspaceInfo("notes", "native", None, busy=False)]


def test_a_damaged_one_is_refused_but_can_be_removed(store):
    fill("true")
    (store / "notes/manifest.json").write_bytes(b"\xff{")
    with pytest.raises(hutch.BackendError, match="damaged"):
        fill("true")
    workspaces.remove("notes")
    assert names() == []


def test_one_in_use_is_refused_to_everyone_else(tmp_path):
    with hutch.Sandbox(workspace="notes") as box:
        for use in (
            lambda: fill("true"),
            lambda: workspaces.remove("notes"),
            lambda: workspaces.export("notes", tmp_path / "out.tar"),
        ):
            with pytest.raises(hutch.WorkspaceBusyError, match="'notes' is in use"):
                use()
        assert workspaces.list()[0].busy
        assert box.exec("touch a").ok
    assert not workspaces.list()[0].busy
    assert os.listdir(tmp_path) == ["home"]


def test_of_many_threads_that_make_it_at_once_one_gets_it(store):
    boxes = [hutch.Sandbox(workspace="notes") for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        errors = [each.exception() for each in [threads.submit(box.start) for box in boxes]]
    for box in boxes:
        box.close()
    assert sum(error is None for error in errors) == 1
    assert sum(isinstance(error, hutch.WorkspaceBusyError) for error in errors) == 7
    assert os.listdir(store / ".transit") == []


def test_a_listing_never_makes_it_look_busy():
    done = threading.Event()

    def keep_listing():
        while not done.is_set():
            workspaces.list()

    with ThreadPoolExecutor() as threads:
        listing = threads.submit(keep_listing)
        try:
            for _ in range(15):
                fill("true")
        finally:
            done.set()
        listing.result()


def test_a_failed_start_frees_it():
    with pytest.raises(hutch.PolicyError, match="cannot seed"):
        fill("true", files={"a": "", "a/b": ""})
    fill("true")


def test_it_survives_a_killed_owner_whose_forked_child_lives_on():
    with python(
        "box = hutch.Sandbox(workspace='notes'); box.exec('echo one > a')\n"
        "if os.fork() == 0: print('ready', flush=True)\n"
        "sys.stdin.read()"
    ) as owner:
        assert owner.stdout.readline() == "ready\n"
        with pytest.raises(hutch.WorkspaceBusyError):
            fill("true")
        owner.kill()
        owner.wait()
        assert fill("cat a") == "one\n"


def test_disk_holds_across_sandboxes():
    fill("head -c 3M /dev/zero > a", disk="4m")
    with hutch.Sandbox(workspace="notes", disk="4m") as box:
        assert box.usage().disk >= 3 * 2**20
        with pytest.raises(OSError, match="No space"):
            box.files.write("b", bytes(2 * 2**20))
        assert box.exec("head -c 2M /dev/zero > b; sleep 20").status == "disk_limit"


@pytest.mark.parametrize(
    "clean",
    [
        lambda box: box.exec("rm a").check(),
        lambda box: box.files.remove("a"),
        lambda box: box.run("import os; os.remove('a')").check(),
    ],
    ids=["exec", "files", "run"],
)
def test_one_over_its_limit_opens_to_be_cleaned_but_not_to_grow(clean):
    fill("head -c 8M /dev/zero > a")
    with hutch.Sandbox(workspace="notes", disk="4m") as box:
        assert box.exec("head -c 1M /dev/zero > b").status == "disk_limit"
        clean(box)
        assert box.exec("head -c 1M /dev/zero > b").ok


@pytest.mark.parametrize(
    ("suffix", "kind"),
    [("tar", ""), ("tar.gz", "gz"), ("tgz", "gz"), ("tar.bz2", "bz2"), ("tar.xz", "xz")],
)
def test_export_is_compressed_as_its_suffix_says(suffix, kind, tmp_path):
    fill("mkdir -p d/e; echo one > d/é; : > empty; chmod +x d/é; ln -s ../é d/e/link")
    assert workspaces.export("notes", tmp_path / f"out.{suffix}") == []
    with tarfile.open(tmp_path / f"out.{suffix}", f"r:{kind}") as tar:
        assert tar.getnames() == ["d", "d/e", "d/e/link", "d/é", "empty"]
        assert tar.extractfile("d/e/link").read() == b"one\n"
        assert tar.getmember("d/é").mode == 0o755


@pytest.mark.parametrize(
    ("path", "problem"), [("out.zip", "must end in"), ("no/out.tar", "not exist"), ("", "folder")]
)
def test_export_refuses_a_bad_target(path, problem, tmp_path):
    fill("true")
    with pytest.raises(hutch.PolicyError, match=problem):
        workspaces.export("notes", tmp_path / path)


def test_export_leaves_out_what_is_unsafe_to_unpack(tmp_path, store):
    (tmp_path / "secret").write_text("of the host")
    fill(
        f"ln -s {tmp_path}/secret file; ln -s {tmp_path} folder; ln -s ../manifest.json up;"
        "ln -s . here; ln -s here/.. chained; mkfifo fifo; echo x > suid"
    )
    (store / "notes/files/suid").chmod(0o6777)
    left_out = workspaces.export("notes", tmp_path / "out.tar")
    assert left_out == ["chained", "fifo", "file", "folder", "up"]
    with tarfile.open(tmp_path / "out.tar") as tar:
        assert tar.getnames() == ["here", "suid"]
        assert tar.getmember("suid").mode == 0o755


@pytest.mark.usefixtures("holes_can_be_found")
def test_holes_and_hard_links_do_not_swell_an_export(tmp_path):
    fill(
        "printf head > holes; truncate -s 5M holes; printf tail >> holes; truncate -s 9M holes;"
        "truncate -s 60M void; seq 20000 > $'z\\xff\\n'; for n in {1..50}; do ln z* $n; done"
    )
    workspaces.export("notes", tmp_path / "out.tar")
    assert (tmp_path / "out.tar").stat().st_size < 2**19
    holes = (b"head".ljust(5 * 2**20, b"\0") + b"tail").ljust(9 * 2**20, b"\0")
    with tarfile.open(tmp_path / "out.tar") as tar:
        assert tar.extractfile("holes").read() == holes
        assert tar.getmember("void").size == 60 * 2**20
    if shutil.which("tar"):
        subprocess.run(["tar", "xf", "out.tar"], cwd=tmp_path, check=True)
        assert (tmp_path / "holes").read_bytes() == holes
        assert (tmp_path / os.fsdecode(b"z\xff\n")).read_text().endswith("\n20000\n")


@pytest.mark.usefixtures("any_depth")
def test_deep_nesting_is_exported_as_far_as_it_can_be_unpacked_and_removed(tmp_path, store):
    nest = "import os\nfor _ in range(2100): os.mkdir('d'); os.chdir('d')"
    try:
        hutch.run(nest, workspace="notes", disk=hutch.UNLIMITED).check()
        assert workspaces.export("notes", tmp_path / "out.tar") == ["/".join("d" * 2049)]
        with tarfile.open(tmp_path / "out.tar") as tar:
            assert len(tar.getnames()) == 2048
    finally:
        workspaces.remove("notes")
    assert (os.listdir(store), os.listdir(store / ".transit")) == ([".transit"], [])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root changes a workspace's owner")
@pytest.mark.usefixtures("any_depth")
def test_a_workspace_of_any_depth_passes_to_another_user(landlock):
    descend = "import os\nfor _ in range(2100): os.makedirs('d', exist_ok=True); os.chdir('d')\n"
    options = {"workspace": "notes", "disk": hutch.UNLIMITED}
    try:
        hutch.run(descend, backend="landlock", **options).check()
        hutch.run(f"{descend}open('file', 'w')", backend="native", **options).check()
    finally:
        workspaces.remove("notes")


def test_an_ordinary_user_exports_and_removes_what_the_code_closed(ordinary_user):
    code = """if True:
        import hutch, os, tarfile
        with hutch.Sandbox(workspace="closed") as box:
            box.exec("mkdir -p a/b; echo one > a/b/c; chmod 0 a/b/c a/b a").check()
        hutch.workspaces.export("closed", "out.tar", backend="native")
        print(tarfile.open("out.tar").extractfile("a/b/c").read())
        with hutch.Sandbox(workspace="closed") as box:
            print(box.exec("for p in a a/b a/b/c; do stat -c %a $p; chmod 700 $p; done").stdout)
            box.exec("chmod 0 a/b a .")
        hutch.workspaces.export("closed", "out.tar", backend="native")
        with hutch.Sandbox(workspace="closed") as box:
            print(box.exec("ls").stdout)
            box.exec("chmod 0 .")
        hutch.workspaces.remove("closed", backend="native")
        print(hutch.workspaces.list(backend="native"))
    """
    done = ordinary_user.run("-c", code)
    assert done.stdout.split() == ["b'one\\n'", "0", "0", "0", "a", "[]"], done.stderr


def test_a_failed_export_keeps_the_old_file(tmp_path):
    fill("head -c 1M /dev/urandom > a")
    (tmp_path / "out.tar").write_text("old")
    with python(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))\n"
        f"try: hutch.workspaces.export('notes', {str(tmp_path / 'out.tar')!r}, backend='native')\n"
        "except OSError as error: print(error.strerror)"
    ) as exporter:
        assert exporter.stdout.read() == "File too large\n"
    assert (tmp_path / "out.tar").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["home", "out.tar"]


def test_a_crash_while_removing_leaves_no_half_workspace(store):
    fill("touch a b c")
    with python(
        "unlink = os.unlink\n"
        "def crash(name, **options):\n"
        "    unlink(name, **options)\n"
        "    if name in 'abc': os._exit(9)\n"
        "os.unlink = crash; hutch.workspaces.remove('notes', backend='native')"
    ) as remover:
        assert remover.wait() == 9
    assert names() == []
    assert fill("ls -A") == ""
    assert os.listdir(store / ".transit") == []


class Engine:
    """A backend that keeps its own workspaces."""

    name, isolation, check, open = "engine", "container", None, None

    def __init__(self):
        self.kept = ["notes", "volume"]
        self.trouble = None

    async def list_workspaces(self):
        if self.trouble:
            await self.trouble()
        return [workspaces.WorkspaceInfo(name, self.name, None, False) for name in self.kept]

    async def export_workspace(self, name, archive):
        for path in ("./a", "../a", "/a", "a/b"):
            archive.add(tarfile.TarInfo(path), io.BytesIO())

    async def remove_workspace(self, name):
        self.kept.remove(name)


@pytest.fixture
def engine(monkeypatch):
    engine, named = Engine(), registry._named
    monkeypatch.setattr(registry, "registered", lambda: {"native": "", "engine": "", "twin": ""})
    monkeypatch.setattr(registry, "_named", lambda n: named(n) if n == "native" else engine)
    fill("true")
    return engine


def test_a_backends_own_workspaces_are_under_the_same_commands(engine, tmp_path):
    listed = [(each.name, each.backend) for each in workspaces.list()]
    assert listed == [("notes", "native"), ("notes", "engine"), ("volume", "engine")]
    assert workspaces.export("volume", tmp_path / "out.tar") == ["../a", "/a", "a/b"]
    with pytest.raises(hutch.PolicyError, match="native and engine each have"):
        workspaces.remove("notes")
    workspaces.remove("notes", backend="engine")
    workspaces.remove("volume")
    assert (engine.kept, names()) == ([], ["notes"])


def test_a_backend_out_of_reach_does_not_break_the_listing(engine):
    async def refuse():
        raise hutch.BackendUnavailableError("nothing answers")

    for engine.trouble in (lambda: asyncio.sleep(1000), refuse):
        assert names() == ["notes"]
    with pytest.raises(hutch.BackendUnavailableError, match="nothing answers"):
        workspaces.list(backend="engine")


def test_the_command_lists_exports_and_removes(capfd, tmp_path):
    fill("touch a; mkfifo $'\\e[2J'")
    assert main(["workspace", "list"]) == 0
    head, row = map(str.split, capfd.readouterr().out.splitlines())
    assert (head[:2], row[:2], row[-1]) == (["NAME", "BACKEND"], ["notes", "native"], "free")
    assert main(["workspace", "list", "--json", "--backend", "native"]) == 0
    (listed,) = json.loads(capfd.readouterr().out)
    assert listed.keys() == {"name", "backend", "created", "busy"}
    assert main(["workspace", "export", "notes", str(tmp_path / "out.tgz")]) == 0
    assert "left out '\\x1b[2J'" in capfd.readouterr().err
    assert main(["workspace", "remove", "note"]) == 125
    assert "did you mean 'notes'" in capfd.readouterr().err
    assert main(["workspace"]) == 125
    assert main(["workspace", "remove", "notes"]) == 0
    assert names() == []


def test_auto_lists_the_hosts_workspaces_though_no_engine_answers(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with hutch.Sandbox(workspace="kept") as box:
        box.exec(["true"])
    assert [each.name for each in hutch.workspaces.list(backend="auto")] == ["kept"]
    with pytest.raises(hutch.BackendUnavailableError):
        hutch.workspaces.list(backend="docker")
