import os
import subprocess
import sys
import threading

import pytest
from support_wrappers import require

import hutch


@pytest.fixture(autouse=True)
def _backend(monkeypatch):
    monkeypatch.setenv("HUTCH_BACKEND", require("bubblewrap"))


def test_the_code_is_never_the_hosts_root_user():
    with hutch.Sandbox(workspace="owned") as box:
        assert "security" in box.exec("touch new").check().enforced
    (made,) = (
        os.path.join(folder, "new")
        for folder, _, names in os.walk(os.environ["HUTCH_HOME"])
        if "new" in names and "owned" in folder
    )
    assert os.stat(made).st_uid != 0
    with hutch.Sandbox(workspace="owned") as box:
        assert box.exec("ls").stdout == "new\n"


def test_the_code_has_new_namespaces_the_filter_and_no_privilege():
    kinds = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]
    script = f"cd /proc/self; cat status; cd ns; readlink {' '.join(kinds)}; unshare -U true 2>&1"
    seen = hutch.run(script, "bash").stdout
    for line in (f"CapPrm:\t{0:016}", f"CapBnd:\t{0:016}", "NoNewPrivs:\t1", "not permitted"):
        assert line in seen
    for kind in kinds:
        assert f"{kind}:[" in seen
        assert os.readlink(f"/proc/self/ns/{kind}") not in seen


@pytest.mark.skipif(os.geteuid() != 0, reason="only root mounts anything before bwrap starts")
def test_no_mount_reaches_a_caller_whose_mounts_are_shared():
    code = """
import collections, hutch, os, subprocess
subprocess.run(["mount", "--make-rshared", "/"], check=True)
before = collections.Counter(open("/proc/self/mounts"))
hutch.run("").check()
after = collections.Counter(open("/proc/self/mounts"))
assert not after - before, after - before
# Removing a mount point, as Docker does for each container, unmounts it in every namespace.
unmounted = [line for line in before - after if os.path.exists(line.split()[1])]
assert not unmounted, unmounted
"""
    private = ["unshare", "--mount", "--propagation=private"]
    subprocess.run([*private, sys.executable, "-c", code], check=True)


def test_only_its_own_folders_are_writable_and_each_is_capped():
    code = """
import os
for path in "/", "/dev", "/etc", "/run", "/home", "/sys", "/workspace", "/tmp", "/dev/shm":
    status = os.statvfs(path)
    print(path, status.f_blocks * status.f_frsize >> 20) if os.access(path, os.W_OK) else None
"""
    assert hutch.run(code, disk="8m").stdout == "/workspace 8\n/tmp 8\n/dev/shm 8\n"


def test_the_guest_and_the_kernels_secrets_are_out_of_reach():
    with hutch.Sandbox() as box:
        box.exec("kill -9 1; kill -STOP 1")
        assert box.exec("cat /proc/1/environ /proc/kallsyms /proc/cmdline /proc/keys").stdout == ""


def test_a_sandbox_outlives_the_thread_that_started_it():
    with hutch.Sandbox() as box:
        thread = threading.Thread(target=box.exec, args=["touch a"])
        thread.start()
        thread.join()
        assert box.exec("ls").stdout == "a\n"


@pytest.mark.needs("git")
def test_a_projects_repositories_and_hidden_paths_are_guarded(tmp_path):
    project = tmp_path / "--odd $name\n"
    for folder in (project, project / "sub/inner"):
        subprocess.run(["git", "init", "-q", folder], check=True)
    (project / "keys").mkdir()
    for path in (".env", "keys/one"):
        (project / path).write_text("secret")
    with hutch.Sandbox(project=project, hide=[".env", "keys"]) as box:
        assert box.exec("cat .env keys/*").stdout == ""
        for attempt in ("touch .git/a", "touch sub/inner/.git/a", "mv sub other", "rm .env"):
            assert not box.exec(attempt).ok, attempt
        box.run("import os; open('new', 'w'); os.rename('new', 'sub/new')").check()
    assert (project / "sub/new").stat().st_uid == os.geteuid()


def test_a_link_that_it_cannot_guard_is_refused(tmp_path):
    (tmp_path / "real").write_text("secret")
    (tmp_path / ".env").symlink_to("real")
    with pytest.raises(hutch.PolicyError, match="cannot keep the link"):
        hutch.run("", write=[tmp_path], hide=[".env"])


def test_a_large_disk_is_held_on_the_hosts_disk_and_removed():
    with hutch.Sandbox(disk="300m") as box:
        box.exec("touch a /tmp/b ~/c").check()
    for _, _, names in os.walk(f"{os.environ['HUTCH_HOME']}/scratch"):
        assert "a" not in names


def test_preloaded_modules_are_there_and_a_missing_one_is_explained():
    assert hutch.run("import sys; print('csv' in sys.modules)", preload=["csv"]).stdout == "True\n"
    with pytest.raises(hutch.PolicyError, match="preload failed"):
        hutch.run("", preload=["no_such_module"])
