"""What a launch grants to Apple's developer tools and to OpenMP. No Mac is involved."""

import re

import pytest
from test_seatbelt_profile import allows, parse

from hutch._backends.seatbelt import xcode
from hutch._backends.seatbelt.sandbox_exec import SeatbeltLaunch
from hutch._launch.template_key import TemplateKey
from hutch._model.operations import Spec
from hutch._model.policy import Policy


def prepared():
    """The arguments of `sandbox-exec`, and the variables."""
    launch = SeatbeltLaunch(spec := Spec(Policy(), warm=False))
    launch._template_key = TemplateKey.of(spec)
    with launch._held:
        invocation = launch._prepare()
    return invocation.argv[1 : invocation.argv.index("--") + 1], invocation.env


def allows_name(arguments, operation, name):
    def matches(kind, *operands):
        if kind.endswith("regex"):
            return any(re.search(each.removeprefix('#"'), name) for each in operands)
        return name.startswith(operands) if kind.endswith("name-prefix") else name in operands

    rules = [rule[2:] for rule in parse(arguments[1]) if rule[:2] == ["allow", operation]]
    return any(matches(*each) for rule in rules for each in rule if isinstance(each, list))


@pytest.fixture
def bundle(tmp_path):
    for name in ("Xcode_26.app/Contents/Developer", "Xcode_26.app/Contents/Frameworks", "Mail.app"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path.resolve() / "Xcode_26.app"


@pytest.mark.parametrize("chosen_by", ["xcode-select", "DEVELOPER_DIR"])
def test_all_of_the_selected_xcode_can_be_run(bundle, chosen_by, monkeypatch):
    developer, link = bundle / "Contents/Developer", bundle.with_name("developer_dir")
    assert not allows(prepared()[0], "file-read-data", developer)
    if chosen_by == "xcode-select":
        link.symlink_to(developer)
        monkeypatch.setattr(xcode, "SELECTIONS", [str(link)])
    else:
        monkeypatch.setenv("DEVELOPER_DIR", f"{developer}/")
    arguments, env = prepared()
    assert allows(arguments, "process-exec", developer / "usr/bin/git")
    assert allows(arguments, "file-map-executable", bundle / "Contents/Frameworks/a")
    assert not allows(arguments, "file-write-data", developer / "usr/bin/git")
    assert not allows(arguments, "file-read-data", bundle.with_name("Mail.app"))
    if chosen_by == "xcode-select":
        assert allows(arguments, "file-read-metadata", link)
    else:
        assert env["DEVELOPER_DIR"] == str(developer)


def test_a_developer_dir_that_is_no_xcode_shows_nothing(bundle, monkeypatch):
    monkeypatch.setenv("DEVELOPER_DIR", str(bundle.parent))
    arguments, env = prepared()
    assert "DEVELOPER_DIR" not in env
    assert not allows(arguments, "file-read-data", bundle)


def test_the_tools_find_a_temporary_folder_and_keep_their_cache_in_the_sandbox():
    arguments, env = prepared()
    assert allows_name(arguments, "mach-lookup", "com.apple.bsd.dirhelper")
    assert allows(arguments, "file-write-create", env["xcrun_db"])
    assert allows_name(arguments, "file-read-metadata", users := "/private/var/folders/zz/a_b/T")
    assert not allows_name(arguments, "file-read-metadata", f"{users}/xcrun_db")
    assert not allows(arguments, "file-write-data", f"{users}/xcrun_db")


def test_openmp_can_register_itself():
    arguments, _ = prepared()
    assert allows_name(arguments, "ipc-posix-shm*", "/__KMP_REGISTERED_LIB_4711")
    assert not allows_name(arguments, "ipc-posix-shm*", "/apple.cfprefs.501v1")
