"""Taking credentials out of a reply, wherever its chunks are cut and however it is compressed."""

import base64
import html
import json
import zlib
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from hutch._egress.streams import CHUNK_SIZE

ENCODINGS: tuple[list[bytes], ...] = ([], [b"gzip"], [b"x-gzip"], [b"deflate"])
"""The values of Content-Encoding that can be scrubbed."""

_MIN_BASE64_LENGTH = 8  # the base64 of less would turn up by chance
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

# Libraries differ in which characters they escape, including the + / = of many tokens.
_IN_JSON = ("", "<>&", "<>&='", "<>&+'`\"")  # most; Go; Gson; .NET
_NOT_IN_URLS = ("", "/", "!'()*", "!#$&'()*+,/:;=?@")  # Go; Python; JavaScript's two
_IN_HTML: tuple[dict[str, str], ...] = (
    {},
    {"&#x27;": "&#039;"},  # PHP
    {"&#x27;": "&#39;", "&quot;": "&#34;"},  # Jinja
    {"&#x27;": "&#39;", "&quot;": "&#34;", "+": "&#43;"},  # Go
    {"+": "&#x2b;"},  # .NET
    {"=": "&#x3d;"},  # Handlebars
)


def encoded_forms(value: str) -> set[bytes]:
    """The forms in which servers commonly repeat a header."""
    in_urls = {quote_plus(value), *(quote(value, safe) for safe in _NOT_IN_URLS)}
    texts = {value, *in_urls, *_in_json(value), *_in_html(value)}
    texts |= {quote(text, "") for text in in_urls}  # a redirect that carries the first URL along
    found = {text.encode() for text in texts}
    if len(value) >= _MIN_BASE64_LENGTH:
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            found.add(encode(value.encode()).rstrip(b"="))
            for offset in range(3):  # within a longer text: the digits that are the value's alone
                digits = encode(bytes(offset) + value.encode())
                found.add(digits[(offset * 8 + 5) // 6 : (offset + len(value)) * 8 // 6])
    return found


def _in_json(value: str) -> Iterator[str]:
    for marks in _IN_JSON:
        yield "".join(
            f"\\u{ord(each):04x}" if each in marks else json.dumps(each)[1:-1] for each in value
        )
    yield json.dumps(value)[1:-1].replace("/", "\\/")  # PHP


def _in_html(value: str) -> Iterator[str]:
    for differences in _IN_HTML:
        text = html.escape(value)
        for usual, own in differences.items():
            text = text.replace(usual, own)
        yield text


class Scrubber:
    """Replaces each key by its value, in either letter case. No key holds a newline."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        shortest_first = sorted(replacements, key=len)
        self._replacements = {key.lower(): replacements[key] for key in shortest_first}
        self._longest = len(shortest_first[-1])
        self._pending = b""
        self._covered = 0
        """How much of the pending data belongs to a key that has been replaced."""

    def whole(self, data: bytes) -> bytes:
        return self._replace(data, len(data), 0)[0]

    def feed(self, data: bytes) -> bytes:
        """Holds back the end of an unfinished line.

        It does so whether or not that looks like the start of a key. Otherwise code that can make
        a server repeat its guesses would learn a secret letter by letter, from what comes late.
        """
        data = self._pending + data
        settled = max(len(data) - self._longest + 1, data.rfind(b"\n") + 1)
        clean, done = self._replace(data, settled, self._covered)
        self._pending, self._covered = data[settled:], max(done - settled, 0)
        return clean

    def end(self) -> bytes:
        return self._replace(self._pending, len(self._pending), self._covered)[0]

    def _replace(self, data: bytes, settled: int, done: int) -> tuple[bytes, int]:
        """What stands for `data[done:settled]`, and where its last key ends.

        Keys that overlap are all replaced, or one that the code knows could uncover another.
        """
        folded = data.lower()
        keys_at: dict[int, bytes] = {}
        for key in self._replacements:  # shortest first, so the longest wins
            start = folded.find(key)
            while 0 <= start < settled:
                keys_at[start] = key
                start = folded.find(key, start + 1)
        pieces = []
        for start, key in sorted(keys_at.items()):
            if start + len(key) > done:
                pieces += [data[done:start], self._replacements[key]]
                done = start + len(key)
        return b"".join([*pieces, data[done:settled]]), done


class Inflater:
    """Undoes gzip or deflate in bounded pieces. Raises `zlib.error` if the data is neither."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._unfinished = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data or self._unfinished:
            piece = self._member.decompress(data, CHUNK_SIZE)
            self._unfinished = not self._member.eof
            if self._member.eof:  # another may follow
                data, self._member = self._member.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
            elif not (data := self._member.unconsumed_tail) and not piece:
                return
            yield piece

    def end(self) -> None:
        if self._unfinished:
            raise zlib.error("the data is cut short")
