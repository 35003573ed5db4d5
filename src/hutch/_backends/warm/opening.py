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
    """With `spare`, the sandbox that a new template is tried with may go on to serve `spec`."""
    # Another interpreter's files have to be looked through, once.
    recipe = await reactor.in_thread(kind.of, spec) if spec.python else kind.of(spec)
    return await warehouse.template_for(recipe, launch, _plain_shape(spec) if spare else None)


def _plain_shape(spec: Spec) -> Shape | None:
    """Its shape, if a failure to start that could only be the machine's fault."""
    shape = Shape.of(spec)
    is_default = shape.security == Security() and shape.workdir == DEFAULT_WORKDIR
    return shape if is_default and not _is_made_to_order(spec) else None


def _is_made_to_order(spec: Spec) -> bool:
    has_profile = spec.policy.security.seccomp_profile not in (None, "unconfined")  # it may change
    return needs_host_folders(spec) or spec.workspace is not None or has_profile


def common_gaps(template: Template, spec: Spec, *, can_mount: bool = False) -> dict[str, str]:
    found = {"image": "it runs the host's programs, not images"}
    found |= watchdog_gaps(spec, has_cgroup=template.cgroups is not None, can_mount=can_mount)
    if why := why_no_cpus(template.cgroups, template.why_no_cgroups):
        found["cpus"] = why
    if (spec.policy._limits.open_files or 0) > (most := most_open_files()):
        found["open_files"] = f"this process's own hard limit is {most}; raise `ulimit -Hn`"
    return found


async def open_sandbox(
    kind: type[Recipe], launch: type[ForkedLaunch], spec: Spec
) -> GuestConnection:
    for _ in range(2):  # no code has run yet, so a template that has died can be replaced
        template = await template_for(kind, launch, spec)
        try:
            return await _open(template, launch, spec)
        except EOFError:
            await asyncio.sleep(0.01)  # for the news of its death, if that is what happened
    raise BackendError("a sandbox ended as it started; the host may be out of memory or processes")


async def _open(template: Template, launch: type[ForkedLaunch], spec: Spec) -> GuestConnection:
    if _is_made_to_order(spec):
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
