"""What is checked before TOML or JSON is parsed, so that small input cannot be costly."""

import json
import tomllib
import tracemalloc

import pytest
from hypothesis import given, strategies as st

from hutch._backends.docker.plan import read_profile
from hutch._model import safe_toml
from hutch._model.errors import PolicyError
from hutch._model.json_size import count_values
from hutch._model.policy import Policy
from hutch._sandbox.packages import inline, pip_settings

TRICKY = st.text("\"'\\#.,:[]{}=\n aé∀", max_size=40)
DEEP_KEY = "a." * 16 + "a=1"
COSTLY_TOML = {
    "key": ("a." * 3000 + "a=1", "16 dotted parts"),
    "quoted-key": ("'=' . \"#\" . " * 1500 + "a=1", "16 dotted parts"),
    "header": ("[" + "a." * 3000 + "a]", "16 dotted parts"),
    "tables": ("".join(f"[k{n}]\n" for n in range(30_000)), "10,000 tables"),
    "number": ("timeout=1." + "1" * 300_000, "10,000 characters"),
    "open-string": ('a="' + '\\"' * 100_000, "Unterminated|Illegal"),
}


def read_policy(text, folder):
    (folder / "policy.toml").write_text(text)
    Policy.load(folder / "policy.toml")


def read_script(text, folder):
    lines = ["/// script", *text.splitlines(), "///"]
    inline.dependencies("".join(f"# {line}\n" for line in lines).encode())


def peak_of_refusing(cause, function, *args):
    tracemalloc.start()
    try:
        with pytest.raises(PolicyError, match=cause):
            function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read", [read_policy, read_script])
@pytest.mark.parametrize("name", COSTLY_TOML)
def test_costly_toml_is_refused_in_little_memory(read, name, tmp_path):
    text, cause = COSTLY_TOML[name]
    assert peak_of_refusing(cause, read, text, tmp_path) < 10 * 2**20


def test_uvs_settings_are_held_to_the_same():
    with pytest.raises(PolicyError, match="not valid"):
        pip_settings._from_uv_file("uv.toml", DEEP_KEY)


def test_a_scripts_block_has_a_largest_size():
    script = b"# /// script\n" + b"# abcdefg\n" * 2**20
    assert peak_of_refusing("over 1 MiB", inline.dependencies, script) < 10 * 2**20


@pytest.mark.parametrize(
    ("content", "cause"),
    [(" " * 2**20 + "{}", "1 MiB"), ("[" * 10**5, "not JSON")],
    ids=["big", "deep"],
)
def test_a_containers_seccomp_profile_is_bounded(content, cause, tmp_path):
    (tmp_path / "profile").write_text(content)
    with pytest.raises(PolicyError, match=cause):
        read_profile(str(tmp_path / "profile"))


@given(TRICKY, st.sampled_from(['"', "'", '"""', "'''", "#"]), TRICKY)
def test_strings_and_comments_neither_count_as_keys_nor_hide_them(text, quote, more):
    content = f"{text}{'.' * 20}{more}"
    if quote.startswith('"'):
        content = content.replace("\\", "\\\\")
    content = {
        '"': content.replace('"', '\\"').replace("\n", "\\n"),
        '"""': content.replace('"""', '""\\"'),
        "'": content.replace("'", "").replace("\n", ""),
        "'''": content.replace("'''", "'' "),
        "#": content.replace("\n", ""),
    }[quote]
    document = f"x = 1 #{content}\n" if quote == "#" else f"x = {quote}{content}{quote}\n"
    assert safe_toml.loads(document) == tomllib.loads(document)
    assert safe_toml.loads(document + DEEP_KEY[2:])["a"]
    with pytest.raises(ValueError, match="dotted parts"):
        safe_toml.loads(document + DEEP_KEY)


def inner_values(value):
    if isinstance(value, dict):
        return max(1, sum(2 + inner_values(each) for each in value.values()))
    if isinstance(value, list):
        return max(1, sum(1 + inner_values(each) for each in value))
    return 0


@given(
    st.recursive(
        st.integers() | TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"]),
    st.sampled_from([0, 2**18 - 10]),
)
def test_json_values_are_counted_in_any_encoding_and_across_pieces(value, encoding, padding):
    document = ["," * padding, value]
    text = json.dumps(document, ensure_ascii=False).encode(encoding)
    assert json.loads(text) == document
    assert count_values(text, 10**6) == inner_values(document)
