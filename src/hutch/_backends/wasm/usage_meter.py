"""A worker's CPU and memory usage, read by both the worker and the host."""

import psutil

from hutch._model.result import Usage


def resident(process: psutil.Process) -> int:
    """RSS without file-backed compiled code, where the system reports that separately."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def used_since(pid: int, cpu_time: float, memory: int) -> Usage:
    try:
        process = psutil.Process(pid)
        spent = sum(process.cpu_times()[:2])
        return Usage(max(spent - cpu_time, 0), max(resident(process) - memory, 0))
    except psutil.Error:  # it has just ended
        return Usage()
