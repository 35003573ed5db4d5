import pytest
from hypothesis import given, settings, strategies as st

from hutch._model.errors import PolicyError
from hutch._model.sizes import LARGEST_SIZE, format_size, parse_size

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    "text", ["256m", "256M", "256MB", "256 MiB", "256Mi", " 0.25g ", "262144k"]
)
def test_every_unit_is_binary(text):
    assert parse_size(text, "memory") == 268_435_456


@pytest.mark.parametrize("value", [4096, 4096.0, "4096", "4096b"])
def test_bare_number_is_bytes(value):
    size = parse_size(value, "disk")
    assert (size, type(size)) == (4096, int)


@pytest.mark.parametrize(
    "value",
    [
        *["", "m", "-1m", "1,5g", "1.2.3m", "1e9", "1.5", "1_000", "²m", "1 2m", "nan", "2p"],
        *[True, -1, 0.5, float("nan"), float("inf"), b"1m", None, 2**63],
        pytest.param(10**5000, id="huge-number"),
        pytest.param("9" * 5000, id="huge-text"),
    ],
)
def test_bad_size_names_the_field(value):
    with pytest.raises(PolicyError, match=r"^memory="):
        parse_size(value, "memory")


def test_misspelled_unit_gets_the_nearest_one():
    with pytest.raises(PolicyError, match=r"'256mbs'.*did you mean 'mb'"):
        parse_size("256mbs", "memory")


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0b"), (1000, "1000b"), (100 * 2**20, "100m"), (3 * 2**29, "1.5g")]
)
def test_format_uses_the_largest_unit(size, text):
    assert format_size(size) == text


@quick
@given(st.integers(0, LARGEST_SIZE))
def test_formatted_size_reads_back_within_rounding(size):
    assert parse_size(format_size(size), "disk") == pytest.approx(size, rel=0.006)


@quick
@given(st.text("0123456789.,- kmgibe\n²") | st.text() | st.floats() | st.integers())
def test_any_input_is_a_size_or_a_one_line_error(value):
    try:
        size = parse_size(value, "disk")
    except PolicyError as error:
        assert str(error).isprintable()
    else:
        assert type(size) is int
        assert 0 <= size <= LARGEST_SIZE
