import json

import pytest
from support_docker import backend

import hutch
from hutch._backends.docker import attach_bridge
from hutch._os import libc
from hutch._wire import control_frames

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.parametrize(
    ("option", "restriction"),
    [(libc.PR_SET_DUMPABLE, "a guest that is not dumpable"), (libc.PR_SET_SECCOMP, "the seccomp")],
)
def test_nothing_runs_if_the_engines_profile_fakes_a_step(option, restriction, tmp_path):
    fake = {"names": ["prctl"], "action": "SCMP_ACT_ERRNO", "errnoRet": 0}
    fake["args"] = [{"index": 0, "value": option, "op": "SCMP_CMP_EQ"}]
    profile = tmp_path / "profile.json"
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [fake]}))
    security = hutch.Security(seccomp_profile=str(profile))
    with pytest.raises(hutch.BackendError, match=f"did not take effect: {restriction}"):
        hutch.run("", "bash", backend=backend(), security=security)


def test_a_runtime_of_another_version_is_explained(monkeypatch):
    monkeypatch.setitem(control_frames.HELLO, "version", "0.0.1")
    monkeypatch.setattr(attach_bridge, "_HELLO", control_frames.frame(control_frames.HELLO))
    with pytest.raises(hutch.BackendError, match=r"installation has changed.*hutch-runtime"):
        hutch.run("", "bash", backend=backend())
