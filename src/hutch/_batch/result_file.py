"""The results of `hutch batch`, which are also its only record of what has been done.

Each line is written whole with one call, so a kill can leave at most the last one cut short.
"""

import json
import os
import shutil
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from hutch._batch.job_file import Line
from hutch._batch.jobs import Outcome
from hutch._model.errors import HutchError
from hutch._model.spelling import quote

VERSION = 1

_START = b'{"version": '


class ResultFileError(HutchError):
    """The file cannot be added to, and has not been touched."""


def line_for(line: Line, outcome: Outcome) -> bytes:
    record = {"version": VERSION, **outcome.to_dict(), "id": line.id, "digest": line.digest}
    if line.metadata is not None:
        record["metadata"] = line.metadata
    return json.dumps(record).encode() + b"\n"


class ResultFile:
    """Open, locked and ready to be added to. Jobs that ended in an error are to be done again."""

    def __init__(self, path: str) -> None:
        self.done: dict[str | int, str] = {}
        """Each finished job's digest, by its id."""
        self.tally: Counter[str] = Counter()
        self._path = path
        self._file: IO[bytes] = open(path, "ab", buffering=0)  # noqa: SIM115
        self._is_plain = stat.S_ISREG(os.fstat(self.fileno()).st_mode)
        try:
            if self._is_plain:
                self._lock(self._file, path)
                self._resume()
        except BaseException:
            self._file.close()
            raise

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        with self._file:
            if self._is_plain:
                os.fsync(self.fileno())

    def _lock(self, file: IO[bytes], path: str) -> None:
        if sys.platform == "win32":
            return
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise ResultFileError(f"another batch is writing {quote(self._path)}; wait for it")

    def _resume(self) -> None:
        is_clean = True
        for text, record in self._records():
            if record is None or "error" in record:
                is_clean = False
                continue
            is_clean &= text.endswith(b"\n")
            self.done[record["id"]] = record["digest"]
            self.tally[record.get("verdict") or record["status"]] += 1
        if not is_clean:
            self._rewrite()

    def _rewrite(self) -> None:
        """Beside the old file and then in its place, so that a kill now loses nothing either."""
        real = os.path.realpath(self._path)
        fresh = open(draft := f"{real}.hutch-draft", "wb")  # noqa: SIM115
        try:
            shutil.copymode(real, draft)
            self._lock(fresh, draft)
            for text, record in self._records():
                if record is not None and "error" not in record:
                    fresh.write(text.rstrip() + b"\n")
            fresh.flush()
            os.fsync(fresh.fileno())
            self._file, old = fresh, self._file
            with old:
                os.replace(draft, real)
        except BaseException:
            os.unlink(draft)
            raise

    def _records(self) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
        """The record is None for a last line that was cut short."""
        with open(self._path, "rb") as file:
            for number, text in enumerate(file, 1):
                if not text.isspace():
                    yield text, self._parse(number, text)

    def _parse(self, number: int, text: bytes) -> dict[str, Any] | None:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            start = text.rstrip(b"\0")[: len(_START)]  # a crash of the machine can leave zeros
            if not text.endswith(b"\n") and _START.startswith(start):
                return None
            record = None
        place = f"line {number} of {quote(self._path)}"
        match record:
            case {"version": int(version)} if version > VERSION:
                raise ResultFileError(
                    f"{place} has format {version}, and this hutch knows {VERSION}; "
                    "upgrade hutch, or name another file"
                )
            case {"version": 1, "id": str() | int(), "digest": str()}:
                if "error" in record or isinstance(
                    record.get("verdict") or record.get("status"), str
                ):
                    return dict(record)
        raise ResultFileError(f"{place} is not a result of hutch batch; name another file with -o")
