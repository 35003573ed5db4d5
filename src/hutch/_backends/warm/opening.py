"""What a forking backend can enforce for a spec, and opening a sandbox for it."""

import asyncio

from hutch._backends import reactor
from hutch._backends.guest.connection import GuestConnection
from hutch._backends.host_folders import find_host_folders, needs_host_folders
from hutch._backends.warm import warehouse
from hutch._backends.warm.launch import ForkedLaunch, Order
from hutch._backends.warm.recipe import Recipe
from hutch._backends.warm.shape import Shape, most_open_files
from hutch._backends.warm.template import Template
from hutch._model.errors import BackendError
from hutch._model.operations import Spec

_NO_CPU_CONTROLLER = (
    "that takes a cgroup with the cpu controller; limit cpu_time instead, name a delegated cgroup "
    "in HUTCH_CGROUP, or on systemd run `sudo systemctl edit user@.service` and add Delegate=yes "
    "under [Service]"
)


async def template_for(kind: type[Recipe], spec: Spec) -> Template:
    # Another interpreter has to be asked about itself, once.
    recipe = await reactor.in_thread(kind.of, spec) if spec.python else kind.of(spec)
    return await warehouse.template_for(recipe)


def common_gaps(template: Template, spec: Spec) -> dict[str, str]:
    found = {"image": "it runs the host's programs, not images"}
    if not (template.cgroups and template.cgroups.limits_cpu):
        found["cpus"] = _NO_CPU_CONTROLLER
    if (spec.policy._limits.open_files or 0) > (most := most_open_files()):
        found["open_files"] = f"this process's own hard limit is {most}; raise `ulimit -Hn`"
    return found


async def open_sandbox(
    kind: type[Recipe], launch: type[ForkedLaunch], spec: Spec
) -> GuestConnection:
    for _ in range(2):  # no code has run yet, so a template that has died can be replaced
        template = await template_for(kind, spec)
        try:
            return await _open(template, launch, spec)
        except EOFError:
            await asyncio.sleep(0.01)  # for the news of its death, if that is what happened
    raise BackendError("a sandbox ended as it started; the host may be out of memory or processes")


async def _open(template: Template, launch: type[ForkedLaunch], spec: Spec) -> GuestConnection:
    shape = Shape.of(spec)
    has_profile = shape.security.seccomp_profile not in (None, "unconfined")  # its file may change
    if needs_host_folders(spec) or spec.workspace is not None or has_profile:
        task = reactor.background(launch_to_order(template, launch, spec))
    else:
        task = warehouse.take(warehouse.Shelf(template, shape, launch))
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

        lease = await reactor.in_thread(workspaces.lease, spec.workspace)
    launch = kind(template, Shape.of(spec), Order(spec, host, lease))
    await launch.start()
    return GuestConnection(launch)
