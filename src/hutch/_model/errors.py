"""The exceptions that hutch raises."""


class HutchError(Exception):
    """The base of every error from hutch. A failure of the sandboxed code is a result instead."""


class PolicyError(HutchError, ValueError):
    """A bad value, or a limit that the backend cannot enforce. No code has run."""


class BackendUnavailableError(HutchError):
    """No suitable backend works here. The message gives each candidate's reason and fix."""


class BackendError(HutchError):
    """The backend failed while setting up or running a sandbox."""


class SandboxClosedError(HutchError):
    """The sandbox was used after it closed or expired."""


class WorkspaceBusyError(HutchError):
    """Another sandbox holds the persistent workspace."""


class PoolTimeoutError(HutchError):
    """No sandbox of the pool came free in time."""


class PathError(HutchError, ValueError):
    """A path leads outside the workspace."""


class FileTooLargeError(HutchError):
    """A file that is read or written whole is larger than `max_file`."""


class InstallError(HutchError):
    """Packages could not be installed. The message ends with what the installer said."""


for _error in (HutchError, *HutchError.__subclasses__()):
    _error.__module__ = "hutch"  # so that tracebacks and pickles use the public name
