"""What may be asked for: packages by name and version. No path, URL or option gets through."""

import re
from collections.abc import Iterable
from itertools import islice

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.languages import find_language

_MAX_PACKAGES = 1000

_MAX_LENGTH = 500
_PREFIXES = {"pypi": "python", "npm": "node"}
_PYTHON = re.compile(
    r"""(?P<name>[A-Z0-9][A-Z0-9._-]*+(?<![._-]))\ *+
    (?P<extras>\[[A-Z0-9._, -]*+\])?\ *+
    (?P<versions>\(?\ *+(?>(?:[<>]=?|[!~]=|===?)\ *+[A-Z0-9.*+!_-]++\ *+(?:,\ *+|(?=[);]|$)))*+\)?)
    \ *+(?:;\ *+(?P<marker>[A-Z0-9_.'"()<>=!~*+ -]++))?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_NODE = re.compile(
    r"(?P<name>(?:@[\w~-][\w.~-]*/)?[A-Z0-9][\w.~-]*)(?:@(?![ .])[\w.^~<>=|*+ -]+)?",
    re.IGNORECASE | re.ASCII,
)
# pip and npm would take these for files.
_ARCHIVES = (".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".tlz", ".lz")
_EXAMPLES = {"python": "'pandas' or 'pandas==2.*'", "node": "'lodash' or 'lodash@4'"}


def parse(value: object, language: str | None) -> tuple[str, ...]:
    """Normalised and sorted, with `npm:` before Node's. `language` is for unprefixed names."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise PolicyError(f"packages={quote(value)} must be a list, like ['pandas', 'npm:lodash']")
    is_node = language is not None and find_language(language).name == "node"
    given = [
        _canonical(each, "node" if is_node else "python")
        for each in islice(value, _MAX_PACKAGES + 1)
    ]
    return _bounded(given)


def merge(earlier: Iterable[str], later: Iterable[str]) -> tuple[str, ...]:
    """A package that is asked for again is wanted as it was asked for last."""
    replaced = set(map(_name, later := list(later)))
    return _bounded([*(each for each in earlier if _name(each) not in replaced), *later])


def by_language(packages: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """As each language's installer takes them."""
    found: dict[str, list[str]] = {}
    for each in packages:
        language = "node" if each.startswith("npm:") else "python"
        found.setdefault(language, []).append(each.removeprefix("npm:"))
    return {language: tuple(each) for language, each in found.items()}


def _bounded(packages: list[str]) -> tuple[str, ...]:
    if len(packages) > _MAX_PACKAGES:
        raise PolicyError(
            f"at most {_MAX_PACKAGES} packages can be named; leave out their dependencies"
        )
    return tuple(sorted(set(packages)))


def _canonical(given: object, language: str) -> str:
    if not isinstance(given, str) or len(given) > _MAX_LENGTH:
        raise PolicyError(f"each package must be text, of at most {_MAX_LENGTH} characters")
    text = given.strip().removeprefix("\ufeff")
    prefix, colon, rest = text.partition(":")
    if colon and prefix.lower() in _PREFIXES:
        language, text = _PREFIXES[prefix.lower()], rest
    found = (_NODE if language == "node" else _PYTHON).fullmatch(text)
    if not found or any(part.lower().endswith(_ARCHIVES) for part in (text, found["name"])):
        shown = re.sub(r"//[^/]*@", "//...@", given)  # a URL may hold a password
        raise PolicyError(
            f"the package {quote(shown)} must be a name from the index, like "
            f"{_EXAMPLES[language]}; paths, URLs and options are not taken"
        )
    if language == "node":
        return f"npm:{text}"
    name = re.sub(r"[-_.]+", "-", found["name"]).lower()
    wanted = re.sub(r"[ ()]", "", f"{found['extras'] or ''}{found['versions']}").rstrip(",")
    return name + wanted + (f"; {found['marker']}" if found["marker"] else "")


def _name(package: str) -> str:
    found = re.match(r"(npm:@?)?[\w.~/-]+?(?=~=|[^\w.~/-]|$)", package)
    assert found
    return found[0]
