"""A repository that the code leaves in a writable folder."""

import subprocess
import sys

import pytest
from support_docker import DEBIAN, RUN, backend, eventually

import hutch

PLANT = "git init -q sub && git -C sub config core.fsmonitor evil"


def is_disarmed(project):
    config = project / "sub/.git/config"
    return config.exists() and "evil" not in config.read_text()


@pytest.mark.parametrize("runtime", ["engine", "gvisor"])
def test_a_planted_setting_is_disarmed_after_the_command(request, engine, tmp_path, runtime):
    request.getfixturevalue(runtime)
    chosen = backend(runtime="runsc") if runtime == "gvisor" else backend()
    with hutch.Sandbox(backend=chosen, project=tmp_path) as box:
        box.exec(PLANT).check()
        assert is_disarmed(tmp_path)


def test_the_watcher_disarms_what_a_killed_callers_container_left(engine, tmp_path):
    program = f"""
import hutch, os
chosen = hutch.Docker(pull="never", image={DEBIAN!r}, labels={{"test-run": {RUN!r}}})
box = hutch.Sandbox(backend=chosen, project={str(tmp_path)!r})
box.exec({PLANT!r} + "; echo; sleep 100", on_stdout=lambda _: os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    eventually(lambda: is_disarmed(tmp_path))


def test_a_writable_folder_within_a_read_only_one_is_disarmed(engine, tmp_path):
    (cache := tmp_path / ".hooks/cache").mkdir(parents=True)
    subprocess.run("git init -q; git config core.hooksPath .hooks", shell=True, cwd=tmp_path)
    hutch.run(f"cd {cache}; {PLANT}", "bash", backend=backend(), project=tmp_path, write=cache)
    assert is_disarmed(cache)


def test_the_records_are_hidden_in_a_writable_folder(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    attack = "rm -rf state/hutch/git/*; mkdir state/hutch/git/forged; mv state old"
    with hutch.Sandbox(backend=backend(), project=tmp_path) as box:
        box.exec(attack)
        (folder,) = (tmp_path / "state/hutch/git").iterdir()
        assert list(folder.glob("*.json"))
        box.files.write("sub/.git/config", "[core]\nfsmonitor = evil")
        assert is_disarmed(tmp_path)
