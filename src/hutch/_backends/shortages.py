"""Running out of descriptors or disk space on the host, which is hutch's failure to report."""

import contextlib
import errno
import os

from hutch._model.errors import BackendError

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)

_ADVICE = {
    errno.EMFILE: "close some files or sandboxes, or raise `ulimit -n`",
    errno.ENFILE: "close some files or sandboxes, or raise fs.file-max",
    errno.ENOSPC: "free some space on the disk that holds HUTCH_HOME or TMPDIR",
    errno.EDQUOT: "free some space on the disk that holds HUTCH_HOME or TMPDIR",
}


def cannot(action: str, error: OSError, otherwise: str = "try again") -> BackendError:
    return BackendError(f"cannot {action}: {error}; {_ADVICE.get(error.errno or 0, otherwise)}")


def require_descriptors(count: int) -> None:
    """Before probing the machine: a file that will not open would pass for a missing feature."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
