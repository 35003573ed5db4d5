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
