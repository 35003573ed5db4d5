"""What JSON would cost to parse, found without parsing it. `{},` alone takes 24 times its size."""

import json

BYTES_PER_VALUE = 64
"""About what a small value takes in memory."""

_CHUNK_SIZE = 2**18


def has_more_values(text: bytes, most: int) -> bool:
    return len(text) > most and count_values(text, most) > most


def count_values(text: bytes, most: int) -> int:
    """Count its values and keys, by the `[`, `{`, `,` and `:` outside strings that lead to them.

    Counting stops soon after `most`. The text need not be valid.
    """
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
        text = text.decode(encoding, "replace").encode()  # `json.loads` takes these too
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = in_string = 0
    for start in range(0, len(text), _CHUNK_SIZE):
        parts = text[start : start + _CHUNK_SIZE].split(b'"')
        count += sum(map(b"".join(parts[in_string::2]).count, b"[{,:"))
        in_string = (in_string + len(parts) - 1) % 2
        if count > most:
            break
    return count
