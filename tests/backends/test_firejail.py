import os
import subprocess
import sys

import pytest
from support_wrappers import require

import hutch
from hutch._backends.firejail import profile
from hutch._backends.firejail.firejail_process import FirejailLaunch


@pytest.mark.parametrize("name", ["a*", "a\nnoblacklist b", "${HOME}", "a#b", "a,b", "a  b", "a "])
def test_a_path_that_firejail_would_interpret_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"^/"):
        profile.text([f"/srv/{name}"], [], host_network=False)
    (tmp_path / name).mkdir()
    with pytest.raises(hutch.PolicyError, match="cannot expose"):
        hutch.run("", backend=require("firejail"), read=[tmp_path / name])


def test_a_folder_with_a_space_is_shown_without_its_neighbour(tmp_path):
    for name in ("a b", "a"):
        (tmp_path / name).mkdir()
    code = "import os, sys; print(os.listdir(sys.argv[1]))"
    result = hutch.run(code, args=[tmp_path], backend=require("firejail"), read=[tmp_path / "a b"])
    assert result.stdout == "['a b']\n"


def test_nothing_runs_if_firejail_starts_the_guest_with_no_sandbox(monkeypatch):
    require("firejail")
    prepare = FirejailLaunch._prepare
    monkeypatch.setattr(
        FirejailLaunch, "_prepare", lambda self: prepare(self)._replace(argv=self._guest_argv())
    )
    with pytest.raises(hutch.BackendError, match="did not take effect"):
        hutch.run("", backend="firejail")


STARTS_AMID_MOUNTS = """
import subprocess, sys, hutch
from hutch._backends.firejail.firejail_process import FirejailLaunch

subprocess.run(["mount", "--make-rshared", "/"], check=True)
loop = 'while [ -d /proc/$PPID ]; do mount -t tmpfs none "$0"; umount "$0"; done'
mounter = subprocess.Popen(["sh", "-c", loop, sys.argv[1]])
open_once, failures = FirejailLaunch.open, []

async def counted(self):
    try:
        return await open_once(self)
    except hutch.BackendError as error:
        failures.append(error)
        if len(failures) == 5:
            mounter.kill()
        raise

FirejailLaunch.open = counted
while len(failures) < 5:
    assert hutch.run("print(1)", backend="firejail").stdout == "1\\n"
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount where firejail is set-uid")
def test_a_start_outlasts_mounts_that_come_and_go_on_the_host(tmp_path):
    require("firejail")
    private = ["unshare", "--mount", "--propagation=private"]
    command = [*private, sys.executable, "-c", STARTS_AMID_MOUNTS, tmp_path]
    subprocess.run(command, check=True, timeout=60)
