"""`hutch check`."""

import argparse
import json
import os
from importlib.util import decode_source

from hutch._cli.parser import UsageError
from hutch._cli.streams import write
from hutch._model.error_text import missing_path, printable, quote
from hutch._model.languages import find_language, language_of
from hutch._validate.check import MAX_CODE_LENGTH, validate
from hutch._validate.findings import Validation

_FOUND_SOMETHING = 1
# Enough, in any encoding, for `validate` to call it too long.
_MAX_BYTES = 4 * (MAX_CODE_LENGTH + 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hutch check [FLAGS] (FILE... | -c CODE | -)"
    parser.epilog = "Exits with 1 if anything is found. This is advice, not a boundary."
    add = parser.add_argument
    add("-c", "--code", help="the code itself; `-` for FILE reads it from stdin")
    add("--language", metavar="NAME", help="python, bash, node or deno (default: by suffix)")
    add("--json", action="store_true", help="print one line of JSON for each file")
    parser.set_defaults(words=[])


def run(args: argparse.Namespace) -> int:
    if (args.code is None) == (not args.words):
        raise UsageError("give either a FILE, -c CODE, or - to read the code from stdin")
    checked = [(path, _check_file(path, args.language)) for path in args.words]
    if args.code is not None:
        checked.append(("-c", validate(args.code, args.language)))
    for path, validation in checked:
        if args.json:
            lines = [json.dumps({"file": path, **validation.to_dict()})]
        else:
            lines = [f"{path}:{i.line}: {i.rule}: {i.message}" for i in validation.issues]
        for line in lines:
            write(1, f"{printable(line)}\n".encode())
    return 0 if all(validation.safe for _, validation in checked) else _FOUND_SOMETHING


def _check_file(path: str, language: str | None) -> Validation:
    if os.path.isdir(path):
        raise UsageError(f"{quote(path)} is a folder; name the files to check")
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            source = file.read(_MAX_BYTES)
    except FileNotFoundError:
        raise missing_path("file", path) from None
    by_suffix = language is None and path != "-"
    name = (language_of(path) if by_suffix else find_language(language or "python")).name
    try:
        code = decode_source(source) if name == "python" else source.decode(errors="replace")
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise UsageError(f"cannot decode {quote(path)}: {error}; save it as UTF-8") from None
    return validate(code, name)
