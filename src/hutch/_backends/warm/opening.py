"""What a forking backend can enforce for a spec, and opening a sandbox for it."""

import asyncio

from hutch._backends import reactor
from hutch._backends.guest.connection import GuestConnection
from hutch._backends.guest.metered import why_no_cpus
from hutch._backends.host_folders import find_host_folders, needs_host_folders
from hutch._backends.warm import warehouse
from hutch._backends.warm.launch import ForkedLaunch, Order
from hutch._backends.warm.recipe import Recipe
from hutch._backends.warm.shape import Shape, most_open_files
from hutch._backends.warm.template import Template
from hutch._backends.watchdog_gaps import watchdog_gaps
from hutch._model.errors import BackendError
from hutch._model.operations import DEFAULT_WORKDIR, Spec
from hutch._model.security import Security


async def template_for(
    kind: type[Recipe], launch: type[ForkedLaunch], spec: Spec, *, spare: bool = True
) -> Template:
    """With `spare`, the sandbox that tests a new template may then be used for `spec`."""
    # Another interpreter's files have to be scanned, once.
    key = await reactor.in_thread(kind.of, spec) if spec.python else kind.of(spec)
    return await warehouse.template_for(key, launch, _probe_key(spec) if spare else None)


def _probe_key(spec: Spec) -> Shape | None:
    """Its sandbox key, if only the machine, and not the spec, could make that fail to start."""
    key = Shape.of(spec)
    is_default = key.security == Security() and key.workdir == DEFAULT_WORKDIR
    return key if is_default and not _cannot_use_spare(spec) else None


def _cannot_use_spare(spec: Spec) -> bool:
    has_profile = spec.policy.security.seccomp_profile not in (None, "unconfined")  # it may change
    return needs_host_folders(spec) or spec.workspace is not None or has_profile


def common_gaps(template: Template, spec: Spec, *, can_mount: bool = False) -> dict[str, str]:
    unsupported = {"image": "it runs the host's programs, not images"}
    unsupported |= watchdog_gaps(spec, has_cgroup=template.cgroups is not None, can_mount=can_mount)
    if why := why_no_cpus(template.cgroups, template.why_no_cgroups):
        unsupported["cpus"] = why
    if (spec.policy._limits.open_files or 0) > (hard_limit := most_open_files()):
        unsupported["open_files"] = (
            f"this process's own hard limit is {hard_limit}; raise `ulimit -Hn`"
        )
    return unsupported


async def open_sandbox(
    kind: type[Recipe], launch: type[ForkedLaunch], spec: Spec
) -> GuestConnection:
    for _ in range(2):  # no code has run yet, so a template that has died can be replaced
        template = await template_for(kind, launch, spec)
        try:
            return await _open(template, launch, spec)
        except EOFError:
            await asyncio.sleep(0.01)  # so that the loop notices if the template has died
    raise BackendError("a sandbox ended as it started; the host may be out of memory or processes")


async def _open(template: Template, launch: type[ForkedLaunch], spec: Spec) -> GuestConnection:
    if _cannot_use_spare(spec):
        return await launch_to_order(template, launch, spec)
    task = warehouse.take(warehouse.Shelf(template, Shape.of(spec), launch))
    try:
        return task.result() if task.done() else await asyncio.shield(task)
    except asyncio.CancelledError:
        warehouse.discard(task)
        raise


async def launch_to_order(
    template: Template, kind: type[ForkedLaunch], spec: Spec
) -> GuestConnection:
    host = await reactor.in_thread(find_host_folders, spec)
    lease = None
    if spec.workspace is not None:
        from hutch._backends import workspaces

        leasing = reactor.in_thread(workspaces.lease, spec.workspace)
        lease = await reactor.uninterrupted(leasing, lambda held: reactor.in_thread(held.release))
    launch = kind(template, Shape.of(spec), Order(spec, host, lease))
    await launch.start()
    return GuestConnection(launch)
