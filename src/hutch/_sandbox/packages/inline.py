"""A script's own list of dependencies (PEP 723)."""

import tomllib

from hutch._model.errors import PolicyError

_OPENING, _CLOSING = "# /// script", "# ///"


def dependencies(source: bytes) -> list[object]:
    blocks = _blocks(source.decode("utf-8-sig", "replace"))
    if len(blocks) > 1:
        raise PolicyError(f"the script has more than one `{_OPENING}` block; keep one")
    try:
        found = tomllib.loads("".join(blocks)).get("dependencies", [])
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"the script's `{_OPENING}` block is not TOML: {error}") from None
    if not isinstance(found, list):
        raise PolicyError("the script's dependencies must be a list, like ['pandas==2.*']")
    return found


def _blocks(text: str) -> list[str]:
    """A block ends at the last closing line of its run of comments."""
    blocks: list[str] = []
    run: list[str] | None = None
    for line in map(str.rstrip, [*text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), ""]):
        if run is None:
            run = [] if line == _OPENING else None
        elif line == "#" or line.startswith("# "):
            run.append(line)
        elif _CLOSING in run:
            end = len(run) - run[::-1].index(_CLOSING) - 1
            blocks.append("".join(f"{each[2:]}\n" for each in run[:end]))
            run = None
        else:
            raise PolicyError(
                f"the script's `{_OPENING}` block has no end; "
                f"begin each of its lines with `# `, and close it with `{_CLOSING}`"
            )
    return blocks
