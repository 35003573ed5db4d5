"""Running a batch on a Ray cluster, with one actor for each slot."""

import asyncio
import logging
import math
import os
import pickle
import time
from typing import Any

from hutch._backends import registry
from hutch._batch.capacity import resources_per_job
from hutch._batch.jobs import Job, JobRequest, JobResult
from hutch._batch.workers import pack_result
from hutch._model.errors import BackendError, BackendUnavailableError, HutchError, PolicyError
from hutch._model.languages import Language, languages, register_language
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import wait_for
from hutch._sandbox.options import Setup

try:
    import ray
    from ray import cloudpickle
    from ray.exceptions import RayError
except ImportError:
    raise BackendUnavailableError("the ray extra is missing; run `pip install ray`") from None

_SLOT_TIMEOUT = 600.0  # with no worker at all; an autoscaler takes minutes to start a node
_INITIAL_BACKOFF = 0.5
_MAX_BACKOFF = 60.0


def connect(address: str | None = None) -> None:
    """Call on the caller's thread, as Ray requires. Reuses an existing connection."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise BackendUnavailableError(f"cannot connect to Ray: {error}") from error


def disconnect() -> None:
    ray.shutdown()


class SlotActor:
    """The actor. Its templates and spare sandboxes last from one job to the next."""

    def prepare(self, known: tuple[Language, ...], setup: Setup) -> str | None:
        """Returns why this node cannot run the batch. It would fail jobs faster than any other."""
        for language in known:
            register_language(language)
        try:
            wait_for(registry.select(registry.candidates(setup.backend), setup.spec))
        except HutchError as error:
            return str(error)
        return None

    def run(self, packed: bytes) -> bytes:
        try:
            return pack_result(wait_for(pickle.loads(packed).execute()))
        except Exception as error:
            return pack_result(error)


class RayExecutor:
    """Ray retries nothing here. The dispatcher does, so each job has exactly one outcome."""

    def __init__(self, setup: Setup, concurrency: int | None) -> None:
        connect()
        self._setup = Setup(setup.spec, setup.backend, {}, ())
        cpus, memory = resources_per_job(setup.spec.policy)
        cpus = math.ceil(cpus)  # Ray has no fractions above one
        self._slots = concurrency or max(_cluster_slots(cpus, memory), 1)
        actor = ray.remote(num_cpus=cpus, memory=memory, scheduling_strategy="SPREAD")
        self._actor_class: Any = actor(SlotActor)
        self._actors: set[Any] = set()
        self._idle: list[Any] = []
        self._working = 0
        self._prepare_errors: dict[object, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_active = time.monotonic()
        self._closed = False

    async def start(self) -> int:
        self._changed = asyncio.Event()
        self._create_lock = asyncio.Lock()
        for _ in range(self._slots):
            self._refill_slot(None)
        return self._slots

    async def slots_for(self, job: Job, request: JobRequest) -> int:
        return 1

    async def run(self, request: JobRequest) -> JobResult:
        try:
            packed = cloudpickle.dumps(request)  # type: ignore[no-untyped-call]
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise PolicyError(f"this job cannot be sent to Ray: {error}") from None
        actor = await self._acquire_actor()
        self._working += 1
        try:
            answer: JobResult | Exception = pickle.loads(await actor.run.remote(packed))
        except RayError as error:
            # Its node may have gone. The idle ones there must not use up the next attempts.
            for suspect in (actor, *self._idle):
                self._refill_slot(suspect)
            self._idle.clear()
            raise BackendError(f"a Ray worker was lost: {_last_line(error)}") from None
        finally:
            self._working -= 1
            self._last_active = time.monotonic()
        self._mark_idle(actor)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        self._closed = True
        async with self._create_lock:
            for task in self._tasks:
                task.cancel()
        await event_loop.in_thread(_kill_actors, list(self._actors))

    async def _acquire_actor(self) -> Any:
        while not self._idle:
            left = self._last_active + _SLOT_TIMEOUT - time.monotonic()
            if len(self._prepare_errors) == self._slots:
                reason = next(iter(self._prepare_errors.values()))
                raise BackendUnavailableError(f"no Ray node can run this batch: {reason}")
            if left <= 0 and not self._working:
                raise BackendUnavailableError(
                    f"Ray has had no room for a worker in {_SLOT_TIMEOUT:.0f} s; see `ray status`"
                )
            self._changed.clear()
            timer = event_loop.loop().call_later(max(left, 1), self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()
        return self._idle.pop()

    def _mark_idle(self, actor: Any) -> None:
        self._idle.append(actor)
        self._changed.set()

    def _refill_slot(self, actor: Any) -> None:
        task = event_loop.background(self._ensure_actor(actor))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _ensure_actor(self, actor: Any) -> None:
        """Mark `actor` idle if it responds; otherwise replace it once the cluster has room."""
        slot, backoff = object(), _INITIAL_BACKOFF
        while not self._closed:
            is_new = actor is None
            try:
                actor = actor or await self._create_actor()
                problem = await actor.prepare.remote(languages(), self._setup)
            except Exception as error:
                problem = f"{_last_line(error)}; every node needs the same hutch and Python"
            if not problem:
                self._prepare_errors.pop(slot, None)
                self._mark_idle(actor)
                return
            self._actors.discard(actor)
            await event_loop.in_thread(_kill_actors, [actor] if actor else [])
            actor = None
            if is_new:
                if slot not in self._prepare_errors:
                    event_loop.log.warning("a Ray node cannot run this batch: %s", problem)
                self._prepare_errors[slot] = problem
                self._changed.set()
                await asyncio.sleep(backoff := min(2 * backoff, _MAX_BACKOFF))

    async def _create_actor(self) -> Any:
        async with self._create_lock:
            actor = await event_loop.in_thread(self._actor_class.remote)
            self._actors.add(actor)
        return actor


def _cluster_slots(cpus: int, memory: int) -> int:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return sum(int(min(o.get("CPU", 0) / cpus, o.get("memory", 0) / memory)) for o in resources)


def _kill_actors(actors: list[Any]) -> None:
    for actor in actors if ray.is_initialized() else ():
        ray.kill(actor)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
