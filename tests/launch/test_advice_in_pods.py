"""Where namespaces are blocked in a Kubernetes pod, the advice is what its owner can follow."""

import os

import pytest

from hutch._launch.namespaces import diagnosis


@pytest.fixture(params=["variable", "token"])
def pod(request, monkeypatch, tmp_path):
    """As under containerd, which leaves no mark of its own."""
    marks, exists = ("/.dockerenv", "/run/.containerenv"), os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path not in marks and exists(path))
    if request.param == "variable":
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    else:
        monkeypatch.setattr(diagnosis, "_POD_SECRETS", str(tmp_path))


@pytest.mark.usefixtures("pod")
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"user/max_user_namespaces": "0"}, "its node's user.max_user_namespaces"),
        ({"kernel/unprivileged_userns_clone": "0"}, "its node's kernel.unprivileged_userns_clone"),
        ({"kernel/apparmor_restrict_unprivileged_userns": "1"}, "appArmorProfile"),
        ({}, "seccompProfile"),
    ],
)
def test_a_pod_is_not_told_to_change_its_node(settings, advice, monkeypatch):
    monkeypatch.setattr(diagnosis, "_read", lambda path: settings.get(path[len("/proc/sys/") :]))
    said = diagnosis.explain("denied")
    assert advice in said and "landlock" in said
    assert "sysctl" not in said and "--security-opt" not in said
    assert diagnosis.remedy() is None
