import contextlib
import json
import struct

import pytest
from hypothesis import given, settings, strategies as st

from hutch._wire import framing

frames = st.tuples(st.integers(0, framing.END), st.integers(0, 2**32 - 1), st.binary(max_size=300))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udc80")),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)  # fmt: skip
messages = st.dictionaries(st.text(), values, max_size=5)


def pour(outbox, sizes):
    """Empty an outbox through a socket that takes only so much at a time."""
    while outbox:
        taken = b"".join(outbox.peek())[: next(sizes)]
        outbox.advance(len(taken))
        yield taken


@given(st.lists(frames), st.randoms(use_true_random=False))
def test_frames_survive_being_cut_anywhere(sent, random):
    outbox, decoder = framing.Outbox(), framing.Decoder(300)
    for frame in sent:
        outbox.put(*frame, urgent=False)
    pieces = pour(outbox, iter(lambda: random.randint(1, 400), None))
    assert [frame for piece in pieces for frame in decoder.feed(piece)] == sent


def test_urgent_frames_overtake_bulk_without_splitting_it():
    outbox, decoder = framing.Outbox(), framing.Decoder(framing.CHUNK)
    for number in range(3):
        outbox.put(framing.DATA, number, bytes(framing.CHUNK), urgent=False)
    pieces = pour(outbox, iter(lambda: 100_000, None))
    begun = next(pieces)
    outbox.put(framing.NOTIFY, 9, b"{}", urgent=True)
    assert [number for _, number, _ in decoder.feed(begun + b"".join(pieces))] == [0, 9, 1, 2]


@pytest.mark.fuzz
@given(st.lists(st.binary(max_size=40)))
def test_any_bytes_give_bounded_frames_or_a_protocol_error(pieces):
    decoder = framing.Decoder(16)
    try:
        for piece in pieces:
            assert all(
                kind <= framing.END and len(data) <= 16 for kind, _, data in decoder.feed(piece)
            )
            assert 0 < decoder.missing <= 16
    except framing.ProtocolError:
        pass


@pytest.mark.parametrize("kind, size", [(framing.DATA, 17), (framing.END + 1, 0)])
def test_bad_frame_is_refused_from_its_header_alone(kind, size):
    with pytest.raises(framing.ProtocolError):
        framing.Decoder(16).feed(struct.pack("!BII", kind, 1, size))


@settings(max_examples=30)
@given(messages)
def test_messages_are_plain_json(message):
    assert json.loads(framing.encode(message)) == message
    assert framing.decode(json.dumps(message).encode()) == message


TOKENS = b'{ } [ ] : , " \\ \\ud800 a - 0 . e 999 NaN Infinity null true \xff \0'.split()


@pytest.mark.fuzz
@given(st.lists(st.sampled_from(TOKENS)).map(b"".join))
def test_any_payload_is_what_json_makes_of_it_or_a_protocol_error(value):
    payload = b'{"a":%b}' % value
    with contextlib.suppress(framing.ProtocolError):
        assert framing.decode(payload) == json.loads(payload)


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"[]",
        b"{}x",
        b"{",
        b'{"a":NaN}',
        b"\xff",
        b'{"a":' * 100_000,
        b'{"a":%s}' % (b"9" * 9999),
    ],
    ids=lambda payload: repr(payload[:12]),
)
def test_what_is_not_one_json_object_is_refused(payload):
    with pytest.raises(framing.ProtocolError):
        framing.decode(payload)
