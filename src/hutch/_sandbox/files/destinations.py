"""Opening the host's folder that the caller names for a sandbox's files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hutch._model.error_text import quote
from hutch._model.errors import PathError
from hutch._model.operations import Spec


def shared_folders(spec: Spec) -> list[str]:
    """The host's folders in which the code can put a link to anywhere."""
    return list(filter(None, (spec.project, *spec.policy.write.values())))


def open_destination(path: str, shared: Iterable[str], *, make: bool = False) -> int:
    """The caller's own links are followed, but none that lies within a `shared` folder."""
    folder, tops = Path(path), list(map(os.path.realpath, shared))
    steps = (*reversed(folder.parents), folder)
    within = (s for s in steps if any(map(Path(os.path.realpath(s)).is_relative_to, tops)))
    trusted = next(within, folder)
    if make:
        os.makedirs(trusted, exist_ok=True)
    fd = os.open(trusted, os.O_RDONLY | os.O_DIRECTORY)
    for name in folder.relative_to(trusted).parts:
        try:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
        except NotADirectoryError:
            raise PathError(
                f"{quote(path)} is or lies behind a file, or a link that the code can change; "
                "name another folder"
            ) from None
        finally:
            os.close(fd)
        fd = inner
    return fd
