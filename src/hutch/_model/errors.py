"""The exceptions that hutch raises.

Each names `hutch` as its module, so that tracebacks and pickles use the public name.
"""


class HutchError(Exception):
    """The base of every error from hutch. A failure of the sandboxed code is a result instead."""

    __module__ = "hutch"


class PolicyError(HutchError, ValueError):
    """A bad value, or a limit that the backend cannot enforce. No code has run."""

    __module__ = "hutch"


class BackendUnavailableError(HutchError):
    """No suitable backend works here. The message gives each candidate's reason and fix."""

    __module__ = "hutch"


class BackendError(HutchError):
    """The backend failed while setting up or running a sandbox."""

    __module__ = "hutch"


class SandboxClosedError(HutchError):
    """The sandbox was used after it closed or expired."""

    __module__ = "hutch"


class WorkspaceBusyError(HutchError):
    """Another sandbox holds the persistent workspace."""

    __module__ = "hutch"


class PoolTimeoutError(HutchError):
    """No sandbox of the pool came free in time."""

    __module__ = "hutch"


class PathError(HutchError, ValueError):
    """A path leads outside the workspace."""

    __module__ = "hutch"


class FileTooLargeError(HutchError):
    """A file that is read or written whole is larger than `max_file`."""

    __module__ = "hutch"


class InstallError(HutchError):
    """Packages could not be installed. The message ends with what the installer said."""

    __module__ = "hutch"
