"""Opening a sandbox: the image, the user, the runtime, and then the container."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from hutch._backends.docker import endpoint, images, mounts, users, volumes
from hutch._backends.docker.api_errors import EngineApiError
from hutch._backends.docker.clients import engine_at, shared
from hutch._backends.docker.facts import EngineFacts, facts_of
from hutch._backends.docker.options import Options
from hutch._backends.docker.plan import ContainerPlan, read_profile
from hutch._backends.docker.runtime_volume import RuntimeVolume
from hutch._client.connection import GuestConnection
from hutch._host_folders.resolve import HostFolders, find_host_folders, needs_host_folders
from hutch._model.error_text import quote
from hutch._model.errors import BackendError, BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.policy import Policy
from hutch._runtime import event_loop
from hutch._wire.sandbox_layout import NOBODY

if TYPE_CHECKING:
    from hutch._backends.docker.engine import Engine

_working_runtimes: set[tuple[endpoint.Endpoint, str | None]] = set()


async def open_sandbox(options: Options, spec: Spec) -> GuestConnection:
    where = endpoint.find(options.socket)
    engine, facts = await engine_at(where), await facts_of(where)
    sweeping = event_loop.background(shared((engine, "sweep"), engine.remove_orphans, keep=False))
    host = HostFolders([], [], [])
    if needs_host_folders(spec):
        host = await event_loop.in_thread(find_host_folders, spec)
    profile = spec.policy.security.seccomp_profile
    profile = profile and await event_loop.in_thread(read_profile, profile)
    image = await images.ensure(engine, options.image_for(spec), options.pull_for(spec))
    user = await _user(engine, facts, spec, image)
    volume = None
    if spec.workspace is not None:
        volume, first_user = await volumes.ensure(engine, spec.workspace, user)
        if spec.policy.security.user is None and not needs_host_folders(spec):
            user = first_user if first_user[0] else user  # the files' owner, in any image
    runtime = RuntimeVolume(engine, facts, options.pull_for(spec))
    planned = await mounts.plan_mounts(spec, host, user, image.volumes, volume)
    plan = ContainerPlan(options, spec, facts, image, user, planned, runtime.mount(), profile)
    task = event_loop.background(_launch(engine, plan, runtime))
    try:
        await asyncio.wait([task, sweeping])
    except asyncio.CancelledError:
        discarding = event_loop.background(_discard(task))
        if volume:  # the container is its lock, and the caller may open it again at once
            await event_loop.within(None, discarding)
        raise
    return task.result()


async def probe_runtime(options: Options, spec: Spec) -> None:
    """Start an empty sandbox, if the image is there. An engine lists even a broken OCI runtime."""
    where, image = endpoint.find(options.socket), options.image_for(spec)
    key = where, options.runtime
    if key in _working_runtimes or not await endpoint.has_image(where, image):
        return
    try:
        plain = options._replace(pull="never")
        await (await open_sandbox(plain, Spec(Policy(), image=image))).close()
    except BackendError as error:
        raise BackendUnavailableError(
            f"the runtime {quote(options.runtime)} does not start a container ({error}); "
            "install it again, or use another"
        ) from None
    _working_runtimes.add(key)


async def _user(engine: Engine, facts: EngineFacts, spec: Spec, image: images.Image) -> users.User:
    if (named := spec.policy.security.user) is not None:
        return await images.ids_of(engine, image, str(named))
    if owner := await users.of_host_folders(spec, facts):
        return owner
    own = await images.ids_of(engine, image, image.user or "root")
    # Nearly every image has an entry for `nobody`, which some programs require.
    return NOBODY if own[0] == 0 else (own[0], own[1] or NOBODY[1])


async def _launch(engine: Engine, plan: ContainerPlan, runtime: RuntimeVolume) -> GuestConnection:
    # These import aiodocker, which `engine_at` has done on a thread by now.
    from hutch._backends.docker.attach_bridge import NoHandshakeError
    from hutch._backends.docker.container import DockerLaunch

    async def start() -> GuestConnection:
        await (launch := DockerLaunch(engine, plan)).start()
        return GuestConnection(launch)

    if await runtime.exists():
        try:
            return await start()
        except (NoHandshakeError, EngineApiError) as error:  # perhaps the runtime is half filled
            event_loop.log.debug("a container did not start at the first attempt: %s", error)
    await runtime.fill(plan.image.id)
    try:
        return await start()
    except NoHandshakeError as output:
        raise BackendError(
            f"a container ended as it started: {output or 'no reason given'}"
        ) from None
    except EngineApiError as error:
        raise BackendError(*error.args) from None


async def _discard(task: asyncio.Task[GuestConnection]) -> None:
    await (await task).close()
