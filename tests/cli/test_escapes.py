"""What of the code's output reaches a terminal."""

import itertools
import json
import re
import subprocess
import sys
import tracemalloc
import tty

import pytest
from hypothesis import given, strategies as st
from support_terminal import terminal

from hutch._cli.escapes import EscapeFilter

HUTCH = [sys.executable, "-m", "hutch"]
CLIPBOARD = b"\x1b]52;c;ZWNobyBoaQ==\a"

SHOWN = [
    "plain\ttext\b\r\n\a é 日本語 🙂 ě Û".encode(),  # the last two end in the byte of a CSI
    b"\x1b[1;31mred\x1b[0m \x1b[38;2;1;2;3m\x1b[4:3m\x1b[38:5:200mx\x1b[m",
    b"\x1b[2J\x1b[H\x1b[10;20H\x1b[3A\x1b[B\x1b[5G\x1b[2K\x1b[K\x1b[2P\x1b[L\x1b[S\x1bM",
    b"\x1b7\x1b[s\x1b[u\x1b8",
    b"\x1b[?1049h\x1b[?25l\x1b[2;9r\x1b(0lqk\x1b(B\x1b[r\x1b[?25h\x1b[?1049l",
]
DROPPED = {
    "clipboard": CLIPBOARD,
    "clipboard query": b"\x1b]52;c;?\x1b\\",
    "title": b"\x1b]0;title\a",
    "screen's title": b"\x1bktitle\x1b\\",
    "link": b"\x1b]8;;https://example.test\x1b\\",
    "palette": b"\x1b]4;1;#000000\xc2\x9c",
    "colour query": b"\x1b]11;?\a",
    "file transfer": b"\x1b]1337;File=name=YQ==:YQ==\a",
    "DCS": b"\x1bP$qm\x1b\\",
    "APC": b"\x1b_Ga=q,t=f;L2V0Yw==\x1b\\",
    "PM": b"\x1b^secret\x1b\\",
    "SOS": b"\x1bXsecret\x1b\\",
    "status": b"\x1b[5n",
    "private cursor report": b"\x1b[?6n",
    "second attributes": b"\x1b[>c",
    "identify": b"\x1bZ",
    "version": b"\x1b[>0q",
    "title report": b"\x1b[21t",
    "window size": b"\x1b[8;99;99t",
    "mode query": b"\x1b[?25$p",
    "key options": b"\x1b[>4;2m",
    "key options query": b"\x1b[?4m",
    "keyboard protocol": b"\x1b[>1u",
    "keyboard query": b"\x1b[?u",
    "checksum of the screen": b"\x1b[1;1;1;1;1;1*y",
    "terminal parameters": b"\x1b[x",
    "size reports": b"\x1b[?2048h",
    "132 columns": b"\x1b[?3h",
    "highlight tracking": b"\x1b[1;2;3;4;5T",
    "printer": b"\x1b[5i",
    "scrollback": b"\x1b[3J",
    "reset": b"\x1bc",
    "leaving UTF-8": b"\x1b%@",
    "eight-bit answers": b"\x1b G",
    "huge count": b"\x1b[2000000000b",
    "endless colour": b"\x1b[" + b"1;" * 200 + b"m",
}
ONLY_INTERACTIVE = {
    "cursor report": b"\x1b[6n",
    "attributes": b"\x1b[c",
    "mouse": b"\x1b[?1003h",
    "focus": b"\x1b[?1004h",
    "paste": b"\x1b[?2004h",
    "arrow keys": b"\x1b[?1h",
    "keypad": b"\x1b=",
}


def filtered(*pieces, encoding="utf-8", interactive=False):
    escapes = EscapeFilter(encoding, interactive=interactive)
    return b"".join([*map(escapes.feed, pieces), escapes.feed(b"", final=True)]), escapes.dropped


def bytewise(data):
    return [bytes([each]) for each in data]


@pytest.mark.parametrize("data", SHOWN)
def test_text_colour_and_drawing_go_through_unchanged(data):
    assert filtered(data) == filtered(*bytewise(data)) == (data, 0)


@pytest.mark.parametrize("interactive", [False, True])
@pytest.mark.parametrize("name", DROPPED)
def test_what_reaches_beyond_the_screen_is_dropped(name, interactive):
    data = b"a" + DROPPED[name] + b"b"
    for pieces in ([data], bytewise(data)):
        assert filtered(*pieces, interactive=interactive) == (b"ab", 1)


@pytest.mark.parametrize("name", ONLY_INTERACTIVE)
def test_only_code_that_gets_all_the_input_may_cause_any(name):
    assert filtered(ONLY_INTERACTIVE[name]) == (b"", 1)
    assert filtered(ONLY_INTERACTIVE[name], interactive=True)[0].startswith(ONLY_INTERACTIVE[name])


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"a\x05\x00\x18\x11\x7fb", "ab"),
        (b"\xc2\x9b6n \xc2\x9d52;c;x\xc2\x9c", "6n 52;c;x"),
        (b"\x9b6n \xc0\x9b \xe0\x82\x9b", "\ufffd6n \ufffd\ufffd \ufffd\ufffd\ufffd"),
        (b"\x1b\x1b]0;x\a[6n", "[6n"),
        (b"\xc2\x1b]0;x\a\x9b6n", "\ufffd\ufffd6n"),
        (b"\x1b[6\x00n", "n"),
        (b"\x1bPtmux;\x1b" + CLIPBOARD + b"\x1b\\", ""),
        (b"\x1b[?1000;7;1004h", "\x1b[?7h"),
        (b"a\x1b]stray\nb", "a\nb"),
        (b"a\x1b[", "a"),
    ],
)
def test_nothing_is_smuggled_in_pieces(data, shown):
    assert filtered(data)[0] == shown.encode()


def test_a_terminal_of_eight_bits_gets_no_c1_control_within_a_character():
    assert filtered(b"caf\xe9 " + "Û6n".encode(), encoding="latin-1")[0] == b"caf\xe9 \xc36n"


@pytest.mark.parametrize(
    ("data", "undoing"),
    [
        (b"\x1b[8m", b"\x1b[m"),
        (b"\x1b[8m\x1b7\x1b[m\x1b8", b"\x1b[m"),
        (b"\x1b[?25l\x1b[?1049h\x1b(0", b"\x1b[?1049l\x1b[?25h\x1b(B"),
        (b"\x1b[1;2r\x1b[4h\x0e", b"\x1b[4l\x1b7\x1b[r\x1b8\x0f"),
        (b"\x1b[?1003h\x1b=", b"\x1b>\x1b[?1003l"),
    ],
)
def test_what_the_code_left_changed_is_undone(data, undoing):
    assert filtered(data, interactive=True)[0] == data + undoing


@pytest.mark.parametrize("start", [b"\x1b]", b"\x1b[", b"\x1bP"])
def test_an_endless_sequence_takes_no_memory(start):
    escapes, piece = EscapeFilter("utf-8"), b"1" * 2**16
    tracemalloc.start()
    try:
        assert not escapes.feed(start) + b"".join(escapes.feed(piece) for _ in range(100))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


fragments = st.sampled_from(
    [
        *SHOWN,
        *DROPPED.values(),
        *ONLY_INTERACTIVE.values(),
        *bytewise(b"\x1b[]P\\?>;:$ \a\n\x05\x18\x9b\x9c\xc2\xe20123456789chlmnqrtuJ("),
        *(b"\x1b[", b"\x1b[?", b"\x1b]", b"1" * 130),
    ]
)
outputs = st.lists(fragments | st.binary(max_size=3), max_size=30).map(b"".join)

# Written apart from the filter's own list, and by final byte alone.
HARMLESS = re.compile(
    r"[^\x00-\x1f\x7f-\x9f]|[\a-\x0f]|\x1b[78DEM]|\x1b[()][0B]|\x1b\[[0-9;:]*[@A-MPSTXZ`abdefmrsu]"
    r"|\x1b\[\d? q|\x1b\[(4|\?(5|7|25|47|1047|1049|2026))[hl]"
)


@pytest.mark.fuzz
@given(outputs)
def test_whatever_is_written_only_whole_harmless_sequences_come_out(data):
    escapes = EscapeFilter("utf-8")
    for start in range(0, len(data), 7):
        assert HARMLESS.sub("", escapes.feed(data[start : start + 7]).decode()) == ""


@pytest.mark.fuzz
@given(outputs, st.lists(st.integers(0, 600)), st.booleans())
def test_it_does_not_matter_where_the_output_is_cut(data, cuts, interactive):
    edges = [0, *sorted(cuts), len(data) + 600]
    pieces = [data[start:end] for start, end in itertools.pairwise(edges)]
    shown, dropped = filtered(data, interactive=interactive)
    assert filtered(*pieces, interactive=interactive) == (shown, dropped)
    assert filtered(shown, interactive=interactive)[1] == 0


def on_a_terminal(run, *words, **options):
    with terminal() as (device, shown):
        tty.setraw(device)
        streams = {"stdin": subprocess.DEVNULL, "stdout": device, "stderr": device}
        done = run(*words, **streams | options)
    return done, bytes(shown)


def cli(*words, **options):
    return subprocess.run([*HUTCH, *words], timeout=60, **options)


MIXED = b"\x1b[31mred\x1b[m" + CLIPBOARD + b"\x1b[6n\xc2\x9b\x05 end\n"
WRITE = f"import os; os.write(1, {MIXED!r})"
AS_SHOWN = b"\x1b[31mred\x1b[m end\n"
NOTE = b"hutch: kept 2 escape sequences from the terminal; a pipe or a file gets every byte\n"


@pytest.mark.parametrize(
    "words",
    [
        ["run", "-c", WRITE],
        ["run", "--max-output", "90", "-c", WRITE],
        ["exec", "--", "python", "-c", WRITE.replace("(1,", "(2,")],
    ],
)
def test_a_terminal_gets_colour_and_no_more(native, words):
    assert on_a_terminal(cli, *words)[1] == AS_SHOWN + NOTE


def test_for_an_ordinary_user_too(ordinary_user):
    words = ("-m", "hutch", "run", "-c", WRITE)
    assert on_a_terminal(ordinary_user.run, *words, capture_output=False)[1] == AS_SHOWN + NOTE


def test_a_pipe_beside_a_terminal_gets_every_byte(native):
    code = f"{WRITE}; os.write(2, {MIXED!r})"
    done, shown = on_a_terminal(cli, "run", "-c", code, stdout=subprocess.PIPE)
    assert (done.stdout, shown) == (MIXED, AS_SHOWN + NOTE)


def test_the_two_streams_cannot_be_joined_into_one_sequence(native):
    code = "import os; os.write(1, b'\\x1b'); os.write(2, b']52;c;x\\a\\n')"
    assert b"\x1b" not in on_a_terminal(cli, "run", "-c", code)[1]


def test_the_line_about_a_limit_cannot_be_concealed(native):
    script = r"printf '\033[8m\033[?25l'; sleep 600"
    done, shown = on_a_terminal(cli, "exec", "--timeout", "2", "--", "sh", "-c", script)
    assert done.returncode == 124
    assert shown.startswith(b"\x1b[8m\x1b[?25l\x1b[?25h\x1b[m\nhutch: the code timed out")


def test_no_other_command_shows_the_codes_text_raw(native, tmp_path):
    name = MIXED.decode().replace("/", "").strip()
    (tmp_path / "jobs").write_text(json.dumps({"id": name, "code": WRITE}) + "\n" + name)
    (tmp_path / f"{name}.sh").write_text("sudo ls")
    fifo = f"import os; os.mkfifo({name!r})"
    cli("run", "--workspace", "escapes", "--backend", "native", "-c", fifo, check=True)
    for words in (
        ["run", "--json", "-c", WRITE],
        ["batch", "jobs"],
        ["check", f"{name}.sh"],
        ["workspace", "export", "escapes", "out.tar", "--backend", "native"],
    ):
        shown = on_a_terminal(cli, *words, cwd=tmp_path)[1]
        assert b"52;c;" in shown
        assert not re.search(rb"\x1b\]|\x1b\[6n|\xc2\x9b|\x05", shown)
