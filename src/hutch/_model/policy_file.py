"""Reading the TOML form of a policy. The fields' values are checked by `Policy`."""

from collections.abc import Collection
from typing import Any

from hutch._model.error_text import missing_path, quote
from hutch._model.errors import PolicyError
from hutch._model.sizes import format_size

FORMAT_VERSION = 1
_MAX_FILE_SIZE = 2**20


def read_policy_file(path: str, top_level_keys: Collection[str]) -> dict[str, Any]:
    """Return the file's table, without `version`. Every error names the file."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_SIZE + 1)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise missing_path("policy file", path) from None
    except OSError as error:
        raise in_file(path, f"cannot be read: {error.strerror}") from None
    try:
        table = _parse(content)
        _check_version(table.pop("version", FORMAT_VERSION))
        _reject_misplaced_keys(table, top_level_keys)
    except PolicyError as error:
        raise in_file(path, str(error)) from None
    return table


def in_file(path: str, problem: str) -> PolicyError:
    return PolicyError(f"policy file {quote(path)}: {problem}")


def _parse(content: bytes) -> dict[str, Any]:
    from hutch._model import safe_toml

    if len(content) > _MAX_FILE_SIZE:
        raise PolicyError(f"larger than {format_size(_MAX_FILE_SIZE)}; is this the right file?")
    try:
        return safe_toml.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise PolicyError("not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise PolicyError(f"not valid TOML: {error}") from None


def _check_version(version: object) -> None:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise PolicyError(
            f"version={quote(version)} is not valid; write version = {FORMAT_VERSION}"
        )
    if version > FORMAT_VERSION:
        raise PolicyError(
            f"version {quote(version)} is newer than this hutch reads ({FORMAT_VERSION}); "
            "upgrade hutch"
        )


def _reject_misplaced_keys(table: dict[str, Any], top_level_keys: Collection[str]) -> None:
    # In TOML, a `memory = "64m"` added at the end of the file joins the last table. In [env] it
    # would pass for a variable, and the limit would silently stay as it was.
    for heading in ("env", "security"):
        section = table.get(heading)
        for key in section if isinstance(section, dict) else ():
            if key in top_level_keys:
                raise PolicyError(
                    f"{key!r} is inside [{heading}]; move it above the file's first [table]"
                )
