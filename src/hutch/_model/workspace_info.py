"""What a backend that keeps persistent workspaces exchanges with hutch."""

from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from tarfile import TarInfo


@dataclass(frozen=True)
class WorkspaceInfo:
    """A persistent workspace.

    Attributes:
        name: What `workspace=` calls it.
        backend: Where it is kept.
        created: Seconds since the epoch, or None if that cannot be read.
        busy: Whether a sandbox has it open.
    """

    name: str
    backend: str
    created: float | None
    busy: bool


class WorkspaceArchive(Protocol):
    """The tar that a workspace is exported to. Its methods block, so call them on a thread."""

    def add(self, member: "TarInfo", content: IO[bytes] | None = None) -> None:
        """Add a member unless it is unsafe. Its name is relative, and its folder comes first.

        `content` must be seekable. Its blocks of zeros become holes, as they may have been.
        """

    def add_folder(self, path: str) -> None:
        """Add everything below a host folder."""
