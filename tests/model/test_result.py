import json
import pickle

import pytest

from hutch._model.result import (
    CommandError,
    CommandTimeoutError,
    Result,
    Status,
    Usage,
    decide_status,
)


def make(status=Status.OK, **changes):
    values = {
        "exit_code": 0 if status is Status.OK else 3,
        "stdout_bytes": b"",
        "stderr_bytes": b"",
        "truncated": False,
        "duration": 0.25,
        "usage": Usage(0.125, None),
        "backend": "native",
        "enforced": frozenset({"timeout", "memory"}),
    }
    return Result(status=status, **values | changes)


def test_exit_code_zero_is_ok_whatever_was_seen():
    assert decide_status(0, list(Status)) is Status.OK


@pytest.mark.parametrize("exit_code", [1, 124, 137, 152])
def test_exit_code_alone_never_blames_a_limit(exit_code):
    assert decide_status(exit_code, ()) is Status.ERROR


def test_causes_are_ranked():
    evidence, ranking = set(Status), []
    while (status := decide_status(1, evidence)) is not Status.ERROR:
        ranking.append(status)
        evidence.remove(status)
    assert " ".join(ranking) == (
        "cancelled memory_limit cpu_limit timeout "
        "output_limit process_limit disk_limit sandbox_lost"
    )


@pytest.mark.parametrize("status", Status)
def test_flags_follow_the_status(status):
    result = make(status)
    assert result.ok == (status == "ok")
    assert result.timed_out == (status == "timeout")
    assert result.oom_killed == (status == "memory_limit")


def test_check_returns_a_good_result():
    result = make(stderr_bytes=b"a warning")
    assert result.check() is result


@pytest.mark.parametrize("status", [status for status in Status if status is not Status.OK])
def test_check_raises_for_every_other_status(status):
    result = make(status)
    with pytest.raises(CommandError) as caught:
        result.check()
    assert caught.value.result is result
    assert isinstance(caught.value, CommandTimeoutError) == (status is Status.TIMEOUT)


def test_check_shows_the_end_of_stderr_with_controls_escaped():
    stderr = "first\n" + "noise\n" * 1000 + "\x1b]0;title\x07\x9b2J\r\u202eKeyError: 'é{x}'\n"
    with pytest.raises(CommandError, match="exit code 3") as caught:
        make(Status.ERROR, stderr_bytes=stderr.encode()).check()
    message = str(caught.value)
    assert message.endswith(r"\x1b]0;title\x07\x9b2J\r\u202eKeyError: 'é{x}'")
    assert "first" not in message


def test_to_dict_is_plain_json():
    result = make(stdout_bytes=b"caf\xc3\xa9\xff", files={"a": b"\xff\0"}, files_skipped=("b",))
    expected = {
        "status": "ok",
        "exit_code": 0,
        "ok": True,
        "timed_out": False,
        "oom_killed": False,
        "limits_hit": [],
        "stdout": "café\ufffd",
        "stderr": "",
        "truncated": False,
        "duration": 0.25,
        "usage": {"cpu_time": 0.125, "peak_memory": None},
        "backend": "native",
        "enforced": ["memory", "timeout"],
        "files": {"a": "/wA="},
        "files_skipped": ["b"],
    }
    assert result.to_dict() == json.loads(json.dumps(result.to_dict())) == expected


def test_repr_stays_short_and_shows_the_end_of_stderr():
    flood = b"x" * 2**20
    text = repr(make(stdout_bytes=flood, stderr_bytes=flood + b"KeyError", files={"a": flood}))
    assert len(text) < 250
    assert "KeyError" in text


def test_result_survives_pickling():
    result = make(Status.TIMEOUT, files={"a": b"1"})
    assert pickle.loads(pickle.dumps(result)) == result
