"""The guest finds a shell's or a kernel's words on the side channel, however they are cut."""

import itertools

from hypothesis import given, strategies as st

from hutch._wire.markers import Marker

WORD = "idle 7 "
PARTS = st.sampled_from([b"idle 7 ", b"idle 7", b"idle 77 ", b"idle", b" 7 ", b"\n", b"\xff"])


@given(st.lists(PARTS).map(b"".join), st.lists(st.integers(0, 80)))
def test_each_occurrence_is_counted_once_wherever_the_stream_is_cut(stream, cuts):
    marker = Marker(WORD)
    pieces = (stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None]))
    assert sum(map(marker.count, pieces)) == stream.count(WORD.encode())
