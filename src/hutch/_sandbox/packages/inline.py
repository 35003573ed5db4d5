"""A script's own list of dependencies (PEP 723)."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from hutch._model import safe_toml
from hutch._model.errors import PolicyError

_OPENING, _CLOSING = "# /// script", "# ///"
_MAX_BLOCK = 2**20


def dependencies(source: bytes) -> list[object]:
    lines = io.TextIOWrapper(io.BytesIO(source), "utf-8-sig", "replace")
    blocks = list(islice(_blocks(lines), 2))
    if len(blocks) > 1:
        raise PolicyError(f"the script has more than one `{_OPENING}` block; keep one")
    try:
        found = safe_toml.loads("".join(blocks)).get("dependencies", [])
    except ValueError as error:
        raise PolicyError(f"the script's `{_OPENING}` block is not TOML: {error}") from None
    if not isinstance(found, list):
        raise PolicyError("the script's dependencies must be a list, like ['pandas==2.*']")
    return found


def _blocks(lines: Iterable[str]) -> Iterator[str]:
    """A block ends at the last closing line of its run of comments."""
    run: list[str] | None = None
    size = 0
    for line in map(str.rstrip, chain(lines, [""])):
        if run is None:
            run = [] if line == _OPENING else None
        elif line == "#" or line.startswith("# "):
            run.append(line)
            if (size := size + len(line) + 1) > _MAX_BLOCK:
                raise PolicyError(f"the script's `{_OPENING}` block is over 1 MiB; shorten it")
        elif _CLOSING in run:
            end = len(run) - run[::-1].index(_CLOSING) - 1
            yield "".join(f"{each[2:]}\n" for each in run[:end])
            run = None
        else:
            raise PolicyError(
                f"the script's `{_OPENING}` block has no end; "
                f"begin each of its lines with `# `, and close it with `{_CLOSING}`"
            )
