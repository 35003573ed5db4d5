"""What `native` can enforce for a spec, and opening a sandbox for it."""

import asyncio

from hutch._backends import reactor
from hutch._backends.guest.connection import GuestConnection
from hutch._backends.host_folders import find_host_folders, needs_host_folders
from hutch._backends.native import warehouse
from hutch._backends.native.launch import NativeLaunch
from hutch._backends.native.plan import Shape, most_open_files
from hutch._backends.native.recipe import recipe_for
from hutch._backends.native.template import Template
from hutch._model.errors import BackendError
from hutch._model.operations import Spec

_NO_CPU_CONTROLLER = (
    "that takes a cgroup with the cpu controller; name a delegated one in HUTCH_CGROUP, "
    "or limit cpu_time instead"
)


async def gaps(spec: Spec) -> dict[str, str]:
    policy, security = spec.policy, spec.policy.security
    template = await _template(spec)
    found = {"image": "it runs the host's programs, not images; leave image= out"}
    if not (template.cgroups and template.cgroups.limits_cpu):
        found["cpus"] = _NO_CPU_CONTROLLER
    if policy.network not in (False, "host"):
        found["network"] = "it has no proxy to allow hosts through; use False or 'host'"
    if (policy._limits.open_files or 0) > (most := most_open_files()):
        found["open_files"] = f"this process's own hard limit is {most}; raise `ulimit -Hn`"
    if security.seccomp_profile not in (None, "unconfined") and not security.no_new_privileges:
        found["security"] = "a seccomp_profile needs no_new_privileges; leave that on"
    if not security.read_only_root and (spec.workspace or not Shape.of(spec).fits_in_memory):
        found["security"] = "read_only_root=False needs a disk in memory; keep disk within 256m"
    return found


async def open_sandbox(spec: Spec) -> GuestConnection:
    for _ in range(2):  # no code has run yet, so a template that has died can be replaced
        template = await _template(spec)
        try:
            return await _open(template, spec)
        except EOFError:
            await asyncio.sleep(0.01)  # for the news of its death, if that is what happened
    raise BackendError("a sandbox ended as it started; the host may be out of memory or processes")


async def _template(spec: Spec) -> Template:
    # Another interpreter has to be asked about itself, once.
    recipe = await reactor.in_thread(recipe_for, spec) if spec.python else recipe_for(spec)
    return await warehouse.template_for(recipe)


async def _open(template: Template, spec: Spec) -> GuestConnection:
    shape = Shape.of(spec)
    has_profile = shape.security.seccomp_profile not in (None, "unconfined")  # its file may change
    if needs_host_folders(spec) or spec.workspace or has_profile:
        task = reactor.background(_launch_to_order(template, shape, spec))
    else:
        task = warehouse.take(template, shape)
    try:
        return task.result() if task.done() else await asyncio.shield(task)
    except asyncio.CancelledError:
        warehouse.discard(task)
        raise


async def _launch_to_order(template: Template, shape: Shape, spec: Spec) -> GuestConnection:
    host = await reactor.in_thread(find_host_folders, spec)
    lease = None
    if spec.workspace:
        from hutch._backends import workspaces

        lease = await reactor.in_thread(workspaces.lease, spec.workspace)
    launch = NativeLaunch(template, shape, lease)
    if spec.project:
        launch.adopt_project(spec.project, its_python=spec.python is None)
    await launch.start(host)
    return GuestConnection(launch)
