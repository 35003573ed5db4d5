"""argparse, with one-line errors that suggest the closest valid name."""

import argparse
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

from hutch._model.errors import HutchError

# Asking for the terminal's width imports shutil and three compression libraries.
_FORMATTER = partial(argparse.HelpFormatter, width=100, max_help_position=32)


class UsageError(HutchError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    """A command that forwards arguments to the code calls `parser.set_defaults(words=[])`.

    `args.words` then holds all that is not a flag, and everything after `--`. Flags before `--`
    are hutch's in any position, so that a late `--timeout` is never passed to the code.
    """

    def __init__(self, **options: Any) -> None:
        # An abbreviation would change its meaning, or fail, when a flag is added.
        options.setdefault("allow_abbrev", False)
        options.setdefault("formatter_class", _FORMATTER)
        super().__init__(**options)

    def read(self, argv: list[str]) -> argparse.Namespace:
        passes_on = self.get_default("words") is not None
        end = argv.index("--") if passes_on and "--" in argv else len(argv)
        args, left = self.parse_known_args(argv[:end])
        for word in left:
            if re.match(r"-[^\d.]", word):
                raise self._unknown_flag(word.partition("=")[0], passes_on)
        if passes_on:
            args.words = [*left, *argv[end + 1 :]]
        elif left:
            self.error(f"unexpected argument {left[0]!r}")
        return args

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            choices = [str(choice) for choice in action.choices]
            kind = f"{action.option_strings[-1]} value" if action.option_strings else "command"
            advice = did_you_mean(str(value), choices) or f"choose from {', '.join(choices)}"
            raise UsageError(f"unknown {kind} {value!r}; {advice}")

    def _unknown_flag(self, flag: str, passes_on: bool) -> UsageError:
        others = [known for known in _flags_of(self) if known != flag]
        advice = did_you_mean(flag, others) or f"see `{self.prog} --help`."
        aside = " The code's own flags go after `--`" if passes_on else ""
        return UsageError(f"unknown flag {flag!r}; {advice}{aside}".removesuffix("."))


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    import difflib

    # Dashes are ignored, or any two flags would look alike.
    by_letters = {each.lstrip("-"): each for each in known}
    matches = difflib.get_close_matches(word.lstrip("-").lower(), by_letters, n=1)
    return f"did you mean {by_letters[matches[0]]!r}?" if matches else None


def _flags_of(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from _flags_of(subcommand)
