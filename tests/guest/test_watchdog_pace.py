"""A poll of memory that is slow, and so rare, must not make the count of tasks rare too."""

from types import SimpleNamespace

from hutch._guest.server.limits import watchdog
from hutch._guest.server.loop import Loop


def test_tasks_are_counted_between_slow_polls_of_memory(monkeypatch):
    loop, calls, clock = Loop(), [], iter(range(0, 100, 3))
    monkeypatch.setattr(watchdog, "process_time", lambda: next(clock))
    dog = watchdog.Watchdog(SimpleNamespace(loop=loop, code_processes=list))
    dog._tallies.append(watchdog.UsageTally(None, {"memory": 2**28, "processes": 10}, 1))
    dog.enforce = lambda: calls.append("memory")
    dog.poll = lambda: calls.append("tasks")
    dog._periodic_poll()
    loop.run_once()
    assert calls == ["memory", "tasks"]
