"""The check on first use, against stand-ins for `sandbox-exec` that do not do its job."""

import sys

import pytest

import hutch
from hutch._backends.seatbelt.backend import Seatbelt
from hutch._backends.seatbelt.sandbox_exec import SeatbeltLaunch
from hutch._backends.seatbelt.self_check import PROBES, verify_containment
from hutch._runtime.sync_bridge import wait_for

SKIP_PROFILE = 'while [ "$1" != -- ]; do shift; done; shift'


def refusal(tmp_path, script):
    class StandIn(SeatbeltLaunch):
        program = str(tmp_path / "sandbox-exec")

    if script:
        (tmp_path / "sandbox-exec").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "sandbox-exec").chmod(0o755)
    with pytest.raises(hutch.BackendUnavailableError) as caught:
        wait_for(verify_containment(StandIn))
    return str(caught.value)


def test_a_launcher_that_confines_nothing_fails_every_probe(tmp_path):
    assert f"code could {', '.join(PROBES)};" in refusal(tmp_path, f'{SKIP_PROFILE}; exec "$@"')


def test_a_rejected_profile_is_refused_with_the_complaint(tmp_path):
    reason = refusal(tmp_path, "echo 'unbound variable: x' >&2; exit 65")
    assert "could not check" in reason
    assert "unbound variable: x" in reason


def test_a_missing_launcher_is_refused(tmp_path):
    assert "could not check" in refusal(tmp_path, None)


@pytest.mark.parametrize("program", ["raise SystemExit(1)", "", "print([])", "print('[false]')"])
def test_probes_that_do_not_all_answer_prove_nothing(tmp_path, monkeypatch, program):
    monkeypatch.setattr("hutch._backends.seatbelt.self_check._PROGRAM", program)
    assert "could not check" in refusal(tmp_path, f'{SKIP_PROFILE}; exec "$@"')


@pytest.mark.skipif(sys.platform == "darwin", reason="it is at home here")
def test_it_is_unavailable_on_other_systems():
    with pytest.raises(hutch.BackendUnavailableError, match="needs macOS"):
        hutch.run("print(1)", backend=Seatbelt())
