"""The cgroups of commands that have ended and left orphan processes running."""

from hutch._client.launcher import Meter
from hutch._model.result import Status, limits_met


class OrphanCgroups:
    """A limit that hits such a process can change what a later command finds."""

    def __init__(self) -> None:
        self._counts: dict[Meter, tuple[int, int]] = {}

    def add(self, meter: Meter, counts: tuple[int, int]) -> None:
        """`counts` are the memory kills and refused forks that have been reported."""
        self._counts[meter] = counts

    def clear(self) -> None:
        self._counts.clear()

    def take_limits_met(self) -> frozenset[Status]:
        met: set[Status] = set()
        for meter, (oom_kills, refused_forks) in list(self._counts.items()):
            is_empty = _is_empty(meter)  # first, so that its counts are final
            now = self._counts[meter] = meter.oom_kills(), meter.refused_forks()
            met |= limits_met(now[0] - oom_kills, now[1] - refused_forks)
            if is_empty:
                del self._counts[meter]
        return frozenset(met)


def _is_empty(meter: Meter) -> bool:
    try:
        return not meter.process_count()
    except FileNotFoundError:
        return True
