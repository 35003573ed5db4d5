"""Resource errors: the host is out of descriptors or disk space. They raise `BackendError`."""

import contextlib
import errno
import os
from collections.abc import Iterator

from hutch._model.errors import BackendError
from hutch._wire.framing import HOST_IS_FULL

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# These say nothing of whether a backend can run here, so they are no reason to try the next.
TRANSIENT_ERRNOS = (*OUT_OF_DESCRIPTORS, errno.ENOMEM, errno.EAGAIN)

_FREE_SPACE = "free some space on the disk that holds HUTCH_HOME, TMPDIR or the project"
_ADVICE = {
    errno.EMFILE: "close some files or sandboxes, or raise `ulimit -n`",
    errno.ENFILE: "close some files or sandboxes, or raise fs.file-max",
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
}


def cannot(action: str, error: OSError, otherwise: str = "try again") -> BackendError:
    return BackendError(f"cannot {action}: {error}; {_ADVICE.get(error.errno or 0, otherwise)}")


@contextlib.contextmanager
def reporting_full_host(action: str) -> Iterator[None]:
    """Wraps a write into a sandbox, so that a full host is not reported as hitting `disk=`."""
    try:
        yield
    except OSError as error:
        if error.strerror != HOST_IS_FULL and error.errno not in OUT_OF_DESCRIPTORS:
            raise
        raise cannot(action, error) from None


def report_fd_exhaustion(action: str, error: BaseException | None) -> None:
    """Even an import needs one. Other errors may be a file operation's, and stay as they are."""
    if isinstance(error, OSError) and error.errno in OUT_OF_DESCRIPTORS:
        raise cannot(action, error) from error


def require_descriptors(count: int) -> None:
    """Call before work that would fail halfway, or mistake EMFILE for a missing file."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
