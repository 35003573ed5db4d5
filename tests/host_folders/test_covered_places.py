"""A host folder is shown whole, or refused, wherever a backend has mounts of its own."""

import json
import os
import subprocess

import pytest
from native_callers import put
from support_needs import require_backend

import hutch

pytest_plugins = ["native_callers"]
pytestmark = pytest.mark.usefixtures("native")

# What a backend could lay its own over, without having to make a place for it.
PARTS = [
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share"),
    *(f"local/{part}" for part in ("bin", "sbin", "lib", "libexec", "include", "share")),
    *("alternatives", "certs", "tmp", "sandbox"),
]
PLACES = [
    *("/usr", "/usr/local", "/usr/share", "/usr/share/absent", "/usr/src", "/bin", "/lib"),
    *("/etc", "/etc/ssl", "/etc/app", "/var", "/var/tmp", "/tmp", "/home", "/home/sandbox"),
    *("/workspace", "/sys", "/run", "/dev/shm", "/opt"),
]
EACH_PLACE = """
    backend, places = json.load(sys.stdin)
    for place in places:
        try:
            with hutch.Sandbox(read={place: "shown"}, backend=backend) as box:
                found = box.exec(["/usr/bin/find", place, "-mindepth", "1", "-printf", "%P\\\\n"])
            print(json.dumps(sorted(found.stdout.split())))
        except hutch.PolicyError as error:
            print(json.dumps("refused" if place in str(error) else str(error)))
"""


@pytest.fixture(params=["native", "bubblewrap"])
def backend(request):
    require_backend(request.param)
    return request.param


def test_a_folder_is_shown_whole_or_refused(caller, backend):
    shown = put(caller.folder / "shown", {f"{part}/own": "" for part in PARTS})
    whole = sorted(str(path.relative_to(shown)) for path in shown.rglob("*"))
    answers = caller.do(EACH_PLACE, json.dumps([backend, PLACES])).splitlines()
    found = dict(zip(PLACES, map(json.loads, answers), strict=True))
    assert {place: got for place, got in found.items() if got not in (whole, "refused")} == {}
    assert found["/usr"] == "refused"
    assert [found[place] for place in ("/usr/share", "/etc/app", "/var", "/home/sandbox")] == [
        whole
    ] * 4


@pytest.mark.parametrize(
    "place", ["/usr", "/usr/local", "/usr/share/absent", "/lib", "/lib/absent", "/etc"]
)
def test_a_refusal_names_the_cause_and_a_place_that_works(backend, place, tmp_path):
    put(tmp_path, {"own": "shown"}).chmod(0o755)
    with pytest.raises(hutch.PolicyError, match=rf"at '{place}' \(programs need the") as refusal:
        hutch.run("", read={place: tmp_path}, backend=backend)
    advised = str(refusal.value).split("'")[-2]
    result = hutch.run(f"cat {advised}/own", "sh", read={advised: tmp_path}, backend=backend)
    assert result.stdout == "shown"


def test_the_systems_folders_may_be_shown_at_their_own_paths_but_only_to_read(backend):
    result = hutch.run("ls /usr", "bash", read=["/usr"], backend=backend)
    assert sorted(result.stdout.split()) == sorted(os.listdir("/usr"))
    with pytest.raises(hutch.PolicyError, match="'/usr/local' cannot be writable"):
        hutch.run("", write=["/usr/local"], backend=backend)


def test_an_interpreter_in_a_project_cannot_be_moved_out_of_the_way(caller, backend):
    environment = caller.folder / "tools/.venv"
    subprocess.run([caller.python, "-m", "venv", "--without-pip", environment], check=True)
    caller.python = str(environment / "bin/python")
    program = f"""
        script = "mv tools/.venv moved; mv tools moved; "
        script += "touch tools/.venv/bin/a a tools/b; mv a tools"
        hutch.run(script, "bash", project=".", backend={backend!r})
    """
    caller.do(program)
    assert sorted(os.listdir(caller.folder / "tools")) == [".venv", "a", "b"]
    assert not (environment / "bin/a").exists()


@pytest.mark.parametrize("place", ["/var/log", "/var/tmp"])
def test_firejail_refuses_the_folders_in_which_it_mounts_its_own(place):
    require_backend("firejail")
    with pytest.raises(hutch.PolicyError, match="would cover"):
        hutch.run("", read=[place], backend="firejail")
