"""Text for one-line errors: quoting values, and "did you mean" suggestions."""

import os
from collections.abc import Iterable
from itertools import islice

from hutch._model.errors import PolicyError

_MAX_QUOTE_LENGTH = 300
_MAX_DIR_ENTRIES = 5000  # a hint is not worth a long wait in a huge folder


def quote(value: object) -> str:
    """Return `repr(value)`, held to one line of readable length."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits
        return f"a huge {type(value).__name__}"
    if len(text) > _MAX_QUOTE_LENGTH:
        text = f"{text[: _MAX_QUOTE_LENGTH // 2]}...{text[-_MAX_QUOTE_LENGTH // 2 :]}"
    return " ".join(text.splitlines())


def printable(text: str, keep: str = "") -> str:
    """Escape whatever could drive a terminal, but for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def unknown(kind: str, name: str, known: Iterable[str]) -> PolicyError:
    """Return the error for a `name` that is not among the `known` ones of its `kind`."""
    choices = list(dict.fromkeys(known))
    problem = f"unknown {kind} {quote(name)}"
    if (guess := _nearest(name, choices)) is not None:
        return PolicyError(f"{problem}; did you mean {quote(guess)}?")
    if choices:
        return PolicyError(f"{problem}; choose from {', '.join(map(quote, choices))}")
    return PolicyError(f"{problem}; there are none to choose from")


def missing_path(what: str, path: str) -> PolicyError:
    """Return the error for a host path that could not be found, with the cause."""
    subject = f"{what} {quote(path)}"
    parts = path.split(os.sep)
    for index, part in enumerate(parts):
        if not part:
            continue
        reached = os.sep.join(parts[: index + 1])
        folder = reached.removesuffix(part) or os.curdir
        try:
            os.stat(reached)
        except FileNotFoundError:
            if os.path.islink(reached):
                return PolicyError(f"{subject} does not exist: {quote(reached)} is a broken link")
            if (guess := _nearest(part, _names_in(folder))) is None:
                return PolicyError(
                    f"{subject} does not exist; there is no {quote(part)} in {quote(folder)}"
                )
            corrected = os.sep.join([*parts[:index], guess, *parts[index + 1 :]])
            if not os.path.exists(corrected):
                corrected = os.sep.join([*parts[:index], guess])
            return PolicyError(f"{subject} does not exist; did you mean {quote(corrected)}?")
        except NotADirectoryError:
            blocker = quote(folder.rstrip(os.sep))
            return PolicyError(f"{subject} does not exist: {blocker} is not a folder")
        except OSError as error:
            return PolicyError(f"{subject} cannot be reached: {error.strerror}")
        except ValueError:
            return PolicyError(f"{subject} holds a character that no path can; remove it")
    return PolicyError(f"{subject} does not exist; check the path")


def _nearest(name: str, choices: Iterable[str]) -> str | None:
    import difflib

    if len(str(name)) > _MAX_QUOTE_LENGTH:  # difflib takes 40 bytes for each character
        return None
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def _names_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in islice(entries, _MAX_DIR_ENTRIES))
    except OSError:
        return []
