"""Guarding the git repositories in a sandbox's writable host folders, from start to close."""

import contextlib
import os
import subprocess
import sys
import threading

from hutch._host_folders.git_guard import crash_recovery
from hutch._host_folders.git_guard.baseline import Baseline
from hutch._host_folders.git_guard.changes import WatchedPaths
from hutch._host_folders.git_guard.disarm import disarm
from hutch._host_folders.git_guard.hidden import check_hidden_paths
from hutch._host_folders.resolve import find_host_folders, lies_in
from hutch._model.errors import BackendError
from hutch._model.operations import Spec
from hutch._os import locked_dirs
from hutch._runtime import event_loop
from hutch._runtime.package_files import PACKAGE_PARENT
from hutch._runtime.process_state import Descriptor, PerProcess
from hutch._storage import data_dirs

_WATCH = f"import sys; sys.path.append(sys.argv[1]); from {crash_recovery.__name__} import watch; "


class GitGuard:
    """Make it before the code starts. Its methods block."""

    def __init__(self, spec: Spec) -> None:
        self.inodes_inside: dict[str, str] = {}
        """The writable folders' inodes, by mount point, as the sandbox saw them at its start."""
        self._lock = threading.Lock()
        self._watched: WatchedPaths | None = None
        try:
            parent = data_dirs.make(data_dirs.git_records())
            crash_recovery.sweep(
                parent, _warn
            )  # first, or what a killed caller left would be trusted
            self._host = host = find_host_folders(spec)
            check_hidden_paths(host)
            self._baseline = Baseline.of(host)
            self._folder = _watched_folder(parent)
            self._record = crash_recovery.write(self._folder.fileno(), self._baseline)
        except OSError as error:
            raise BackendError(
                f"cannot keep a record of the writable folders: {error}; "
                "set XDG_STATE_HOME to a folder with room that you can write to"
            ) from error

    @property
    def places(self) -> set[str]:
        """Where the writable folders are inside."""
        return set(self._baseline.writable)

    def is_affected(self, paths: list[str], *, moved: bool) -> bool:
        """Whether a change at these paths inside calls for `disarm`."""
        places, watched = self.places, self._watched
        on_host = [self._host.source(path) for path in paths if lies_in(path, places)]
        if not on_host:
            return False
        comes_from_elsewhere = moved and len(on_host) < len(paths)
        return not watched or comes_from_elsewhere or watched.is_affected(on_host, moved=moved)

    def disarm(self) -> list[str]:
        """Returns a line for each thing that it set aside."""
        disarmed, failures = self._disarm()
        for failure in failures:
            _warn(failure)
        return disarmed

    def close(self) -> None:
        """Call this once nothing of the code's runs any more."""
        _, failures = self._disarm()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._record, dir_fd=self._folder.fileno())
        if failures:
            raise BackendError("\n".join(failures))

    def _disarm(self) -> tuple[list[str], list[str]]:
        with self._lock:
            report = disarm(self._baseline)
            self._watched = report.watched
        for line in report.disarmed:
            _warn(line)
        return report.disarmed, report.failures


def _warn(line: str) -> None:
    event_loop.log.warning("%s", line)


class _DetachedPopen(subprocess.Popen[bytes]):
    def __del__(self) -> None:
        """No `ResourceWarning`: it is meant to run on after the caller."""


class _Watcher:
    """One serves all of a caller's sandboxes."""

    def __init__(self, parent: str) -> None:
        self.folder, lock = locked_dirs.create_locked(parent)
        self.lock = Descriptor(lock)
        self._process: _DetachedPopen | None = None

    def keep_running(self) -> None:
        if self._process and self._process.poll() is None:
            return
        boot = _WATCH + "watch(sys.argv[2])"
        self._process = _DetachedPopen(
            [sys.executable, "-I", "-S", "-c", boot, PACKAGE_PARENT, self.folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        assert self._process.stdout
        with self._process.stdout as answer:
            if not answer.read(1):
                raise BackendError("the process that watches writable folders did not start")


_watchers = PerProcess(dict[str, _Watcher])
_starting = PerProcess(threading.Lock)


def _watched_folder(parent: str) -> Descriptor:
    watchers = _watchers.value
    with _starting.value:
        if parent not in watchers or not os.path.isdir(watchers[parent].folder):
            watchers[parent] = _Watcher(parent)
        watchers[parent].keep_running()
        return watchers[parent].lock
