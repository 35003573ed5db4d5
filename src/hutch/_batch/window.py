"""How far a batch reads ahead of its caller, and the order in which outcomes leave."""

from collections import deque
from collections.abc import Mapping

from hutch._backends.reactor import WrappedExit
from hutch._batch import values
from hutch._batch.cases import Case
from hutch._batch.jobs import Outcome, results_of
from hutch._batch.verdicts import Judgement
from hutch._sandbox.options import Content

# Behind one slow job the rest go on, until their outcomes take up this much.
_MOST_HELD = 128 * 2**20
_LEAST_WEIGHT = 2**13


class Window:
    def __init__(self, concurrency: int, *, ordered: bool) -> None:
        self.ready: deque[Outcome] = deque()
        self.unfinished = 0
        self._most_unfinished = 2 * concurrency  # so that a slot never waits for the caller
        self._ordered = ordered
        self._opened = 0
        self._released = 0
        self._held: dict[int, tuple[Outcome, int]] = {}
        self._weight = 0

    @property
    def has_room(self) -> bool:
        return self.unfinished < self._most_unfinished and self._weight < _MOST_HELD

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
            self._held[outcome.index] = outcome, (weight := _weigh(outcome))
            self._weight += weight
            return
        self.ready.append(outcome)
        self._released += 1
        while self._released in self._held:
            following, weight = self._held.pop(self._released)
            self._weight -= weight
            self.ready.append(following)
            self._released += 1


def _weigh(outcome: Outcome) -> int:
    """It keeps its job alive too, whose cases may be much larger than its output."""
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
        size += sum(values.weigh(case.value) for case in outcome._answer.cases)
    return size + _LEAST_WEIGHT * max(1, len(results))
