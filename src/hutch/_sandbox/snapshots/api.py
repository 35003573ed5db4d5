"""`box.snapshot`, `Sandbox(snapshot=)` and `box.fork`."""

import asyncio
from contextlib import aclosing

from hutch._model.access import host_path
from hutch._model.backend import Connection
from hutch._model.errors import PolicyError
from hutch._model.limits import UNLIMITED, Unlimited
from hutch._model.operations import Spec
from hutch._model.policy import limits_of
from hutch._model.sizes import parse_size
from hutch._runtime import event_loop
from hutch._sandbox.files.destinations import shared_folders
from hutch._sandbox.files.upload import read_in_thread, write_in_thread
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.options import Setup, Snapshot, StrPath, check_type, host_provides_workspace
from hutch._sandbox.packages.install import InstalledPackages
from hutch._sandbox.snapshots import workspace_copy

Size = int | str | Unlimited | None


async def snapshot(core: Core, path: StrPath, *, max_size: Size = None) -> list[str]:
    """Save the workspace and the list of packages in a tar file, for `Sandbox(snapshot=path)`.

    The file appears whole or not at all. Returns what was left out: sockets and FIFOs.

    Args:
        path: A file of the host's. It is compressed if its name ends in .gz or .tgz.
        max_size: The most content to save, holes aside; by default `disk` or `max_file`,
            whichever is larger.
    """
    from hutch._sandbox.snapshots import snapshot_file

    target, spec = host_path(path, "snapshot"), core.setup.spec
    await event_loop.in_thread(snapshot_file.check_target, target)
    reader = workspace_copy.WorkspaceReader(spec, _size_limit(spec, max_size), "raise max_size=")
    async with core.use() as connection:
        packages = core.state(InstalledPackages).names
        writer = await event_loop.uninterrupted(
            event_loop.in_thread(
                snapshot_file.SnapshotWriter, target, packages, shared_folders(spec)
            ),
            undo=lambda unused: event_loop.in_thread(unused.discard, asyncio.CancelledError()),
        )
        try:
            itself = await event_loop.in_thread(
                workspace_copy.names_within, spec, target, writer.temp_path
            )
            async with aclosing(reader.items(connection, itself)) as items:
                await write_in_thread(items, writer.take)
            await event_loop.uninterrupted(event_loop.in_thread(writer.commit))
        except BaseException as error:
            writer.discard(error)
            raise
    return reader.left_out


async def fork(core: Core, id: str | None, disk: Size) -> Core:
    check_type(id, str, "id", "text")
    spec = workspace_copy.with_own_workspace(core.setup.spec)
    spec = spec._replace(policy=spec.policy.replace(disk=disk))
    reader = workspace_copy.WorkspaceReader(
        core.setup.spec, limits_of(spec.policy).disk, "give fork a larger disk="
    )
    async with core.use() as source:
        setup = core.setup._replace(
            spec=spec._replace(packages=core.state(InstalledPackages).names),
            backend=core.instance.backend,
            files={},
            directories=(),
            snapshot=None,
            id=id,
            metadata=dict(core.metadata),
            detach=False,
        )
        copy = core.sibling(setup)
        try:
            async with aclosing(reader.items(source)) as items:
                await workspace_copy.write(await copy.prepare(), spec, items)
            await copy.start()
        except BaseException:
            await copy.close()
            raise
    return copy


def with_snapshot(setup: Setup, path: object) -> Setup:
    """Only the manifest is read here. The rest is checked as it goes into the sandbox."""
    from hutch._sandbox.snapshots import snapshot_file

    spec, source = setup.spec, host_path(path, "snapshot")
    if spec.workspace is not None or host_provides_workspace(spec):
        other = "a host folder" if spec.workspace is None else "workspace="
        raise PolicyError(f"snapshot= and {other} both claim the workspace; keep one")
    if stored := snapshot_file.read_packages(source):
        from hutch._sandbox import requirements

        packages = requirements.merge(requirements.parse(stored, None), spec.packages)
        spec = spec._replace(packages=packages)
    return setup._replace(spec=spec, snapshot=Snapshot(source, stored))


async def restore(connection: Connection, spec: Spec, source: Snapshot) -> None:
    from hutch._sandbox.snapshots import snapshot_file

    max_bytes, longest = limits_of(spec.policy).disk, _size_limit(spec, None)
    items = snapshot_file.read_items(source.path, source.packages, max_bytes, longest)
    await workspace_copy.write(connection, spec, read_in_thread(items))


def _size_limit(spec: Spec, max_size: Size) -> int | None:
    if max_size is not None:
        return None if max_size is UNLIMITED else parse_size(max_size, "max_size")
    limits = limits_of(spec.policy)
    return limits.disk and max(limits.disk, limits.max_file or 0)
