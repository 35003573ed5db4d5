"""The annotations of a reply's type are what the host checks it against."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

import pytest

from hutch._client.replies import checked
from hutch._wire.framing import ProtocolError


class Inner(TypedDict):
    count: int


class Sample(TypedDict):
    tag: Literal["a", "b"]
    seconds: float
    flag: bool
    names: Sequence[object]
    inner: Inner
    path: NotRequired[str | None]


GOOD = {"tag": "a", "seconds": 1, "flag": False, "names": [], "inner": {"count": 1}}


def test_only_the_declared_fields_are_kept():
    assert checked(Sample, GOOD | {"more": 1}) == GOOD | {"path": None}


@pytest.mark.parametrize(
    "lie",
    [
        {"tag": "c"},
        {"tag": ["a"]},
        {"seconds": True},
        {"seconds": None},
        {"seconds": 10**400},
        {"flag": 0},
        {"names": "a"},
        {"inner": None},
        {"inner": {"count": 1.5}},
        {"path": "a\0"},
    ],
)
def test_a_field_that_breaks_its_annotation_is_refused(lie):
    with pytest.raises(ProtocolError):
        checked(Sample, GOOD | lie)
