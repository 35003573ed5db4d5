"""The device and inode that the guest must find at each path that a wrapper has mounted."""

from typing import TYPE_CHECKING

from hutch._host_folders.resolve import HostFolders
from hutch._launch.programs.view import within
from hutch._os.real_paths import identity

if TYPE_CHECKING:
    from hutch._wire.root_plan import View


def of_programs(view: "View", host: HostFolders) -> dict[str, list[int]]:
    """For the guest to verify. System paths are left out: no sandbox can have changed them."""
    replaced = [folder.inside for folder in host.shown]
    trees = [tree for tree in view["trees"] if tree["source"]["as_owner"]]
    paths = [tree["target"] for tree in trees if tree["target"] == tree["source"]["path"]]
    paths = [path for path in paths if path not in replaced and not within(path, host.hidden)]
    return {path: identity(path) for path in paths}
