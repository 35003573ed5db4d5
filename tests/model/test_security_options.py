import re
from pathlib import Path

import pytest

from hutch._model.errors import PolicyError
from hutch._model.security import CAPABILITIES, Security, numeric_user

KERNEL_HEADER = Path("/usr/include/linux/capability.h")


@pytest.mark.skipif(not KERNEL_HEADER.exists(), reason="needs the kernel's headers")
def test_capability_index_is_the_kernels_number():
    defined = re.findall(r"#define CAP_(\w+)\s+(\d+)\b", KERNEL_HEADER.read_text())
    names = [name for name, _ in sorted(defined, key=lambda pair: int(pair[1]))]
    assert len(names) > 30
    assert all(ours == theirs for ours, theirs in zip(CAPABILITIES, names, strict=False))


def test_capabilities_are_normalised():
    security = Security(capabilities=["cap_net_raw", "CHOWN", "NET_RAW"])
    assert security.capabilities == ("CHOWN", "NET_RAW")
    assert {security} == {Security(capabilities=("CAP_CHOWN", "net_raw"))}


@pytest.mark.parametrize(
    ("user", "ids"),
    [
        (None, None),
        (0, (0, 0)),
        ("1000", (1000, 1000)),
        ("1000:50", (1000, 50)),
        ("root", (0, 0)),
        ("nobody", (65534, 65534)),
    ],
)
def test_user_resolves_to_ids(user, ids):
    assert numeric_user(Security(user=user)) == ids


def test_other_names_are_kept_for_images_but_have_no_ids():
    security = Security(user="postgres")
    assert security.user == "postgres"
    with pytest.raises(PolicyError, match="'postgres' needs an image"):
        numeric_user(security)


def test_profile_path_is_stored_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Security(seccomp_profile=Path("p.json")).seccomp_profile == f"{tmp_path}/p.json"
    assert Security(seccomp_profile="unconfined").seccomp_profile == "unconfined"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"user": user}, "^user=") for user in (True, -1, "-1", 2**32, "", "1:", "1:2:3", "a\n")],
        ({"read_only_root": "false"}, "True or False"),
        ({"no_new_privileges": 0}, "True or False"),
        ({"capabilities": ["NET_RWA"]}, "did you mean 'NET_RAW'"),
        ({"capabilities": [13]}, "must be a name"),
        ({"seccomp_profile": False}, "seccomp_profile"),
        ({"readonly_root": False}, "did you mean 'read_only_root'"),
    ],
)
def test_bad_option_is_refused(options, message):
    with pytest.raises(PolicyError, match=message):
        Security(**options)
