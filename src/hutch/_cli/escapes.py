"""Filtering the code's output for a terminal: only text, colour and on-screen drawing pass.

This is an allow-list. Only whole characters and whole sequences are let through, so no
split between chunks, dropped sequence or second stream can join harmless pieces into a harmful one.
"""

import codecs
import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
      \x1b \[ [ -?]* (?P<csi_end> [@-~] )?
    # OSC, DCS, SOS, PM, APC and screen's title. A stray one hides no more than its own line.
    | \x1b (?P<string> [\]PX^_k] ) [^\a\n\x18\x1a\x1b\x9c]* (?P<string_end> [\a\x9c] )?
    | \x1b [ -/]* (?P<escape_end> [0-~] )?
    # A C1 control opens no sequence here, as text that was decoded wrongly is full of them.
    | (?P<control> [\x00-\x06\x0e-\x1a\x1c-\x1f\x7f-\x9f] )
    """,
    re.VERBOSE,
)
_STRING_TERMINATOR = "\x1b\\"
_MAX_SEQUENCE = 256

_STATELESS = re.compile(
    r"""
      \x1b [78DEM]                                # save, restore, and a line up or down
    | \x1b \[ (?: \d{0,5} [@A-GILMPSTXZ`abde]     # move, insert, delete, scroll, repeat
                | \d{0,5} (?: ;\d{0,5} )? [Hf]    # place the cursor
                | [012]? [JK]                     # erase; 3J would take the scrollback
                | [su] )
    """,
    re.VERBOSE,
)
_PRIVATE_MODES = re.compile(r"\x1b\[\?(\d{1,5}(?:;\d{1,5})*)([hl])")


class Setting(NamedTuple):
    """Terminal state that persists after the code changes it, until hutch resets it."""

    change: str
    default: str
    """Like `change`, a pattern: of those changes that leave nothing to undo."""
    undo: str


def _mode(number: int, default: str = "l") -> Setting:
    undo = f"\x1b[?{number}{default}"
    return Setting(rf"\x1b\[\?{number}[hl]", re.escape(undo), undo)


_STYLES = (
    Setting(r"\x1b\([0B]", r"\x1b\(B", "\x1b(B"),  # line drawing, in three ways
    Setting(r"\x1b\)[0B]", r"\x1b\)B", "\x1b)B"),
    Setting(r"[\x0e\x0f]", r"\x0f", "\x0f"),
    Setting(r"\x1b\[\d{0,3}([;:]\d{0,3})*m", r"\x1b\[0*m", "\x1b[m"),  # colour and style
)
_SAVING_STYLES = ("\x1b7", "\x1b[s", "\x1b[?1049h")
_SCREEN_MODES = (
    *(_mode(number) for number in (47, 1047, 1049)),  # the alternate screen
    _mode(5),  # reverse video, for a visual bell
    _mode(7, default="h"),  # line wrap
    _mode(25, default="h"),  # the cursor is visible
    _mode(2026),  # updates are held back until a frame is complete
    Setting(r"\x1b\[4[hl]", r"\x1b\[4l", "\x1b[4l"),  # insertion
    Setting(r"\x1b\[\d{0,5}(;\d{0,5})?r", r"\x1b\[;?r", "\x1b7\x1b[r\x1b8"),  # the scroll region
    Setting(r"\x1b\[[0-6]? q", r"\x1b\[0? q", "\x1b[0 q"),  # the cursor's shape
)
_INPUT_MODES = (
    _mode(1),  # what the arrow keys send
    Setting(r"\x1b[=>]", r"\x1b>", "\x1b>"),  # and the keypad
    _mode(2004),  # pasted text is marked
    *(_mode(number) for number in (1000, 1002, 1003, 1004, 1006)),  # the mouse, and focus
)
# Where the cursor is, and what kind of terminal it is. The answers are only numbers.
_QUERIES = ("\x1b[6n", "\x1b[c", "\x1b[0c")


class EscapeFilter:
    """Filters one stream, whose chunks may be split anywhere.

    `interactive` says that all of the terminal's input goes to the code. The code may then change
    what the keys and the mouse send, and send the queries that full-screen programs need.
    """

    def __init__(self, encoding: str, *, interactive: bool = False) -> None:
        self.dropped = 0
        """How many escape sequences."""
        self.sent_query = False
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        self._queries = _QUERIES if interactive else ()
        self._settings = _SCREEN_MODES + (_INPUT_MODES if interactive else ()) + _STYLES
        changes = (f"(?P<_{index}>{each.change})" for index, each in enumerate(self._settings))
        self._change = re.compile("|".join(changes))
        self._changed: set[Setting] = set()
        self._saved: set[Setting] = set()
        """Changes that were saved with the cursor, and may have come back with it."""
        self._unfinished = ""

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        """Return the safe output. The `final` chunk also resets what the code left changed."""
        text, self._unfinished = self._unfinished + self._decoder.decode(data, final), ""
        shown = _TOKEN.sub(self._filter_token, text)
        if final:
            self.dropped += bool(self._unfinished)
            left = self._changed | self._saved
            shown += "".join(setting.undo for setting in self._settings if setting in left)
            self._unfinished, self._changed, self._saved = "", set(), set()
        return shown.encode(self._encoding, "replace")

    def _filter_token(self, token: re.Match[str]) -> str:
        if token.end() == len(token.string) and token.lastgroup in (None, "string"):
            # Past that length, only its kind and the fact that it is too long still matter.
            self._unfinished = token[0][: _MAX_SEQUENCE + 1]
            return ""
        if len(token[0]) > _MAX_SEQUENCE:
            parts = [""]
        elif modes := _PRIVATE_MODES.fullmatch(token[0]):
            parts = [f"\x1b[?{int(number)}{modes[2]}" for number in modes[1].split(";")]
        else:
            parts = [token[0]]
        allowed = list(filter(self._is_allowed, parts))
        if allowed != parts and not token["control"] and token[0] != _STRING_TERMINATOR:
            self.dropped += 1
        return "".join(allowed)

    def _is_allowed(self, sequence: str) -> bool:
        if sequence in _SAVING_STYLES:
            self._saved |= self._changed.intersection(_STYLES)
        if change := self._change.fullmatch(sequence):
            setting = self._settings[int(str(change.lastgroup)[1:])]
            is_default = re.fullmatch(setting.default, sequence)
            (self._changed.discard if is_default else self._changed.add)(setting)
            return True
        if sequence in self._queries:
            self.sent_query = True
            return True
        return bool(_STATELESS.fullmatch(sequence))
