"""Reading jobs from JSON Lines. A line describes a job, but cannot grant it host access."""

import hashlib
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from hutch._batch.jobs import Job
from hutch._judge.values import check_literal
from hutch._model.error_text import quote, unknown
from hutch._model.errors import PolicyError
from hutch._model.json_size import has_more_values
from hutch._model.limits import Limits

LONGEST_LINE = 64 * 2**20

_BOM = b"\xef\xbb\xbf"
_NOT_TEXT = "the jobs are not UTF-8 text; unpack the file, or save it as UTF-8"
_FROM_ARRAY = "; `jq -c '.[]'` turns an array into lines"
_MAX_ID_LENGTH = 1000
_MAX_VALUES = 2**22
_LIMITS = (*Limits._fields, "on_output_limit")
_FIELDS = (
    *("id", "code", "language", "stdin", "args", "files", "env", "collect"),
    *("cases", "compare", "tolerance", "fail_fast", "metadata", "limits", *_LIMITS),
)
_FLAGS_ONLY = ("network", "read", "write", "backend", "image", "policy", "project", "workspace")


class JobLine(NamedTuple):
    """What `hutch batch` keeps as a job's `id`."""

    number: int
    id: str | int
    digest: str
    """A hash of the job's options, independent of JSON formatting."""
    metadata: Any


class BadLine(NamedTuple):
    number: int
    problem: str


def read_jobs(file: IO[bytes]) -> Iterator[Job | BadLine]:
    first_seen: dict[object, int] = {}
    for number, text in enumerate(_lines(file), 1):
        if number == 1 and text and b"\0" in text:
            raise PolicyError(_NOT_TEXT)
        if number == 1 and text and text.strip(_BOM + b" \r\n") == b"[":
            raise PolicyError(f"the jobs must be one object a line{_FROM_ARRAY}")
        try:
            if text is None:
                raise PolicyError("it is longer than 64 MiB; give large data with --file or --read")
            if not (text := text.removeprefix(_BOM).strip()):
                continue
            fields = _parse_object(text)
            job = _parse_job(number, fields)
            if (first := first_seen.setdefault(fields["id"], number)) != number:
                raise PolicyError(f"line {first} has the id {quote(fields['id'])} too; change one")
        except PolicyError as error:
            yield BadLine(number, str(error))
        else:
            yield job


def count_lines(file: IO[bytes]) -> int | None:
    """Count the non-blank lines. None for a pipe, which can be read only once."""
    if not file.seekable():
        return None
    start = file.tell()
    count = sum(text is None or not text.isspace() for text in _lines(file))
    file.seek(start)
    return count


def _lines(file: IO[bytes]) -> Iterator[bytes | None]:
    """None stands for a line that is too long, which is never held whole."""
    while text := file.readline(LONGEST_LINE + 1):
        if len(text) <= LONGEST_LINE:
            yield text
            continue
        if b"\0" in text:  # binary data, possibly endless
            raise PolicyError(_NOT_TEXT)
        while text and not text.endswith(b"\n"):
            text = file.readline(2**20)
        yield None


def _parse_object(text: bytes) -> dict[str, Any]:
    if has_more_values(text, _MAX_VALUES):
        raise PolicyError(
            f"it has more than {_MAX_VALUES:,} values; split its cases among several jobs"
        )
    try:
        fields = json.loads(text.decode(), object_pairs_hook=_reject_duplicate_keys)
    except UnicodeDecodeError as error:
        raise PolicyError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise PolicyError(
            f"it is not JSON ({error.msg}, column {error.pos + 1}); "
            "each line must be one whole object, and end with a line feed"
        ) from None
    except RecursionError:
        raise PolicyError("it is nested too deeply") from None
    except PolicyError:
        raise
    except ValueError:
        raise PolicyError("it has a number of more than 4,300 digits; give it as text") from None
    if not isinstance(fields, dict):
        advice = _FROM_ARRAY if isinstance(fields, list) else ""
        raise PolicyError(f'it must be an object, like {{"id": 1, "code": "print(1)"}}{advice}')
    return fields


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise PolicyError(f"it has {quote(name)} twice; keep one")
        fields[name] = value
    return fields


def _parse_job(number: int, fields: dict[str, Any]) -> Job:
    check_literal(fields, "it")
    for name in fields:
        if name in _FLAGS_ONLY:
            raise PolicyError(f"a job cannot set {name}; give --{name} to the whole batch")
        if name not in _FIELDS:
            problem = str(unknown("field", name, _FIELDS)).partition("; choose from")
            advice = '; put data of your own under "metadata"' if problem[1] else ""
            raise PolicyError(problem[0] + advice)
    options = {name: value for name, value in fields.items() if value is not None}
    options |= _parse_limits(options.pop("limits", {}), options)
    id, metadata = options.pop("id", None), options.pop("metadata", None)
    if type(id) not in (str, int) or not 0 < len(str(id)) <= _MAX_ID_LENGTH:
        raise PolicyError(
            f'"id" must be a whole number, or text of 1 to {_MAX_ID_LENGTH} characters'
        )
    if not isinstance(options.get("code"), str):
        raise PolicyError('"code" must be the source, as text')
    if not isinstance(options.get("stdin", ""), str):
        raise PolicyError('"stdin" must be text')
    try:
        json.dumps(metadata, allow_nan=False)
    except ValueError:
        raise PolicyError('"metadata" has NaN or infinity, which JSON lacks; use null') from None
    digest = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:16]
    return Job(**options, id=JobLine(number, id, digest, metadata))


def _parse_limits(limits: object, beside: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(limits, dict):
        raise PolicyError('"limits" must be an object, like {"timeout": 5}')
    for name in limits:
        if name not in _LIMITS:
            raise unknown("limit", name, _LIMITS)
        if name in beside:
            raise PolicyError(f'it has {quote(name)} both in "limits" and beside them; keep one')
    return limits
