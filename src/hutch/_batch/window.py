"""How far a batch reads ahead of its caller, and the order in which outcomes leave."""

from collections import deque

from hutch._batch.jobs import Job, Outcome
from hutch._model.result import Result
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
        self._held: dict[int, Outcome] = {}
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
        self.unfinished -= 1
        if self._ordered and outcome.index != self._released:
            self._held[outcome.index] = outcome
            self._weight += _weigh(outcome)
            return
        self.ready.append(outcome)
        self._released += 1
        while following := self._held.pop(self._released, None):
            self._weight -= _weigh(following)
            self.ready.append(following)
            self._released += 1


def _weigh(outcome: Outcome) -> int:
    answer = outcome._answer
    results = [answer] if isinstance(answer, Result) else []
    if answer is not None and not isinstance(answer, Result):
        results = [case.result for case in answer.cases]
    pieces = (p for r in results for p in (r.stdout_bytes, r.stderr_bytes, *r.files.values()))
    return _LEAST_WEIGHT * max(1, len(results)) + sum(map(len, pieces)) + _code_size(outcome.job)


def _code_size(job: Job) -> int:
    return len(job.code) if isinstance(job.code, Content) else 0
