"""What /metrics reports. No label's value comes from a client, so their number is bounded."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "hutch_requests", "HTTP requests answered.", ["route", "code"], registry=registry
        )
        self._commands = Counter(
            "hutch_commands", "Programs and commands that ended.", ["status"], registry=registry
        )
        self.failures = Counter(
            "hutch_failures", "Work that hutch itself failed to do.", registry=registry
        )
        self._duration = Histogram(
            "hutch_command_seconds", "How long they ran.", buckets=_SECONDS, registry=registry
        )
        self.wait = Histogram(
            "hutch_queue_seconds", "The wait for a worker.", buckets=_SECONDS, registry=registry
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"hutch_{name}", meaning, registry=self.registry).set_function(read)

    def count_command(self, status: str, duration: float) -> None:
        self._commands.labels(status).inc()
        self._duration.observe(duration)
