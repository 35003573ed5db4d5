"""The folder and network policies that a backend without mounts does not support."""

import os

from hutch._host_folders.resolve import HostFolders, below
from hutch._model.error_text import quote
from hutch._model.operations import Spec


def unsupported_network(spec: Spec) -> dict[str, str]:
    """The proxy listens on a loopback that must be the sandbox's alone, and its only way out."""
    if spec.policy.network in (False, "host"):
        return {}
    return {"network": "it cannot allow some hosts and not others; use False or 'host'"}


def unsupported_remapping(spec: Spec) -> dict[str, str]:
    unsupported = {}
    for field in ("read", "write"):
        for inside, path in getattr(spec.policy, field).items():
            if inside != path:
                unsupported[field] = f"it can show {quote(path)} only at its own path; give a list"
    return unsupported


def unsupported_folders(spec: Spec, host: HostFolders) -> dict[str, str]:
    """Rules on paths only ever grant: they cannot move a folder, or deny a part of one."""
    unsupported = unsupported_remapping(spec)
    if records := host.git.records:
        unsupported["project" if spec.project else "write"] = (
            f"it cannot keep the code from hutch's records in {quote(records)}; show less, or "
            "set XDG_STATE_HOME to a folder outside the writable ones"
        )
    own = records and os.path.realpath(records)
    hidden = [path for path in host.hidden if host.source(path) != own]
    if hidden:
        unsupported["hide"] = f"it cannot hide {quote(hidden[0])} in a folder that it shows"
    writable = [folder.host for folder in host.shown if folder.writable]
    for folder in host.shown:
        if not folder.writable and any(below(folder.host, outer) is not None for outer in writable):
            unsupported["read"] = (
                f"it cannot keep {quote(folder.host)} read-only in a writable folder"
            )
    if host.protected:
        unsupported["project" if spec.project else "write"] = (
            f"it cannot keep {quote(host.protected[0])} read-only, so the code could plant a git "
            "hook there; to accept that, name that path in write= too"
        )
    return unsupported


def unsupported_scratch_access(spec: Spec, host: HostFolders, scratch: str) -> dict[str, str]:
    """`scratch` holds every sandbox's files, and the links that all of them have on PATH."""
    unsupported = {}
    for folder in host.shown:
        if below(scratch, folder.host) is not None:
            field = "write" if folder.writable else "read"
            unsupported["project" if folder.host == spec.project else field] = (
                f"{quote(folder.host)} holds other sandboxes' files; "
                "show a folder within it, or set TMPDIR to somewhere else"
            )
    return unsupported
