"""Taking credentials out of a reply, wherever its chunks are cut and however it is compressed."""

import base64
import html
import json
import zlib
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from hutch._egress.streams import PIECE

ENCODINGS: tuple[list[bytes], ...] = ([], [b"gzip"], [b"x-gzip"], [b"deflate"])
"""The values of Content-Encoding that can be looked into."""

_SHORTEST_ENCODED = 8  # the base64 of less would turn up by chance
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def spellings(value: str) -> set[bytes]:
    """The forms in which servers commonly repeat a header."""
    in_json = json.dumps(value)[1:-1]
    for_scripts = in_json.translate({ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&"})
    texts = {value, in_json, in_json.replace("/", "\\/"), for_scripts, html.escape(value)}
    texts |= {quote(value), quote(value, safe=""), quote_plus(value)}
    found = {text.encode() for text in texts}
    if len(value) >= _SHORTEST_ENCODED:
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            found.add(encode(value.encode()).rstrip(b"="))
            for offset in range(3):  # within a longer text: the digits that are the value's alone
                digits = encode(bytes(offset) + value.encode())
                found.add(digits[(offset * 8 + 5) // 6 : (offset + len(value)) * 8 // 6])
    return found


class Scrubber:
    """Replaces each key by its value, in either letter case. No key holds a newline."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = {key.lower(): value for key, value in replacements.items()}
        self._longest = max(map(len, replacements))
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        return self._replace(data, len(data))[0]

    def feed(self, data: bytes) -> bytes:
        """Holds back the end of an unfinished line.

        It does so whether or not that looks like the start of a key. Otherwise code that can make
        a server repeat its guesses would learn a secret letter by letter, from what comes late.
        """
        data = self._held + data
        settled = max(len(data) - self._longest + 1, data.rfind(b"\n") + 1)
        clean, self._held = self._replace(data, settled)
        return clean

    def end(self) -> bytes:
        return self.whole(self._held)

    def _replace(self, data: bytes, settled: int) -> tuple[bytes, bytes]:
        """Deal with the keys that start before `settled`. Returns the result, and what is left."""
        folded = data.lower()
        keys_at: dict[int, bytes] = {}
        for key in sorted(self._replacements, key=len):  # the longest has the last word
            start = folded.find(key)
            while 0 <= start < settled:
                keys_at[start] = key
                start = folded.find(key, start + 1)
        pieces, done = [], 0
        for start, key in sorted(keys_at.items()):
            if start >= done:
                pieces += [data[done:start], self._replacements[key]]
                done = start + len(key)
        cut = max(done, settled)
        return b"".join([*pieces, data[done:cut]]), data[cut:]


class Inflater:
    """Undoes gzip or deflate in bounded pieces. Raises `zlib.error` if the data is neither."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._unfinished = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data or self._unfinished:
            piece = self._member.decompress(data, PIECE)
            self._unfinished = not self._member.eof
            if self._member.eof:  # another may follow
                data, self._member = self._member.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
            elif not (data := self._member.unconsumed_tail) and not piece:
                return
            yield piece

    def end(self) -> None:
        if self._unfinished:
            raise zlib.error("the data is cut short")
