"""How far a batch reads ahead of its caller, and the order in which outcomes are yielded."""

from collections import deque
from collections.abc import Mapping

from hutch._batch.jobs import Outcome, results_of
from hutch._judge import values
from hutch._judge.cases import Case
from hutch._judge.verdicts import Judgement
from hutch._runtime.event_loop import WrappedExit
from hutch._sandbox.options import Content

# Jobs after a slow one keep running until their buffered outcomes take this much memory.
_MAX_BUFFERED_BYTES = 128 * 2**20
_MIN_OUTCOME_BYTES = 2**13


class ReadAheadWindow:
    def __init__(self, concurrency: int, *, ordered: bool) -> None:
        self.ready: deque[Outcome] = deque()
        self.unfinished = 0
        self._max_unfinished = 2 * concurrency  # so that a slot never waits for the caller
        self._ordered = ordered
        self._opened = 0
        self._released = 0
        self._buffered: dict[int, tuple[Outcome, int]] = {}
        self._buffered_bytes = 0

    @property
    def has_room(self) -> bool:
        return self.unfinished < self._max_unfinished and self._buffered_bytes < _MAX_BUFFERED_BYTES

    def open(self) -> int:
        """Returns the next job's index."""
        self.unfinished += 1
        self._opened += 1
        return self._opened - 1

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome.error, WrappedExit):  # a callback's, which ends the whole batch
            raise outcome.error.original
        self.unfinished -= 1
        if self._ordered and outcome.index != self._released:
            self._buffered[outcome.index] = outcome, (size := _estimate_size(outcome))
            self._buffered_bytes += size
            return
        self.ready.append(outcome)
        self._released += 1
        while self._released in self._buffered:
            following, size = self._buffered.pop(self._released)
            self._buffered_bytes -= size
            self.ready.append(following)
            self._released += 1


def _estimate_size(outcome: Outcome) -> int:
    """An outcome also references its job, whose cases may be much larger than its output."""
    job = outcome.job
    results = [] if outcome._answer is None else results_of(outcome._answer)
    cases = job.cases if isinstance(job.cases, list | tuple) else ()
    tables = [
        *(vars(each) if isinstance(each, Case) else each for each in cases),
        *(table for each in results for table in (vars(each), each.files)),
        *(vars(job), job.options, job.options.get("files")),
    ]
    pieces = (piece for each in tables if isinstance(each, Mapping) for piece in each.values())
    size = sum(len(piece) for piece in pieces if isinstance(piece, Content))
    if isinstance(outcome._answer, Judgement):
        size += sum(values.estimate_size(case.value) for case in outcome._answer.cases)
    return size + _MIN_OUTCOME_BYTES * max(1, len(results))
