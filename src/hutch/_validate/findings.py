"""The values that `validate` takes and returns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.languages import find_language


@dataclass(frozen=True)
class Issue:
    """One finding: the rule's name, the line (from 1), and what is wrong."""

    rule: str
    line: int
    message: str


@dataclass(frozen=True)
class Validation:
    """What `validate` found, in the order of the lines."""

    issues: list[Issue]

    @property
    def safe(self) -> bool:
        """Whether nothing was found. That is no proof that the code is harmless."""
        return not self.issues

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values."""
        return {"safe": self.safe, "issues": [asdict(issue) for issue in self.issues]}


@dataclass(frozen=True)
class Rule:
    """A rule of the caller's own. Give it one or more of `command`, `call` and `pattern`.

    Args:
        name, message: What its issues say.
        command: Flags a shell command, in any language: its first words, as in "git push", or a
            function that is given its words and returns whether to flag it.
        call: Flags a call in Python or JavaScript, by a dotted name in which `*` is a wildcard.
        pattern: Flags where a regular expression matches the source, comments included.
        languages: The languages of the code that it applies to; all, unless given.
    """

    name: str
    message: str
    _: KW_ONLY
    command: str | Callable[[Sequence[str]], object] | None = None
    call: str | None = None
    pattern: str | re.Pattern[str] | None = None
    languages: Sequence[str] | None = None

    def __post_init__(self) -> None:
        subject = f"rule {quote(self.name)}"
        texts = [self.name, self.message, *([] if self.call is None else [self.call])]
        texts += [] if self.command is None or callable(self.command) else [self.command]
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise PolicyError(f"{subject} needs text for its name, message, command and call")
        if self.command is None and self.call is None and self.pattern is None:
            raise PolicyError(f"{subject} can match nothing; give it command=, call= or pattern=")
        if self.pattern is not None and not isinstance(self.pattern, re.Pattern):
            try:
                object.__setattr__(self, "pattern", re.compile(self.pattern, re.MULTILINE))
            except (re.error, TypeError) as error:
                raise PolicyError(f"{subject} has a bad pattern: {error}") from None
        if self.languages is not None:
            given = [self.languages] if isinstance(self.languages, str) else self.languages
            object.__setattr__(self, "languages", tuple(find_language(n).name for n in given))
