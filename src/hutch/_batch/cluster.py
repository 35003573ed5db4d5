"""Running a batch on a Ray cluster, with one actor for each slot."""

import asyncio
import logging
import math
import os
import pickle
import time
from typing import Any

from hutch._backends import reactor, selection
from hutch._batch.capacity import needs
from hutch._batch.jobs import Answer, Job, Order
from hutch._batch.workers import pack_answer
from hutch._model.errors import BackendError, BackendUnavailableError, HutchError, PolicyError
from hutch._model.languages import Language, languages, register_language
from hutch._sandbox.errands import wait_for
from hutch._sandbox.options import Setup

try:
    import ray
    from ray import cloudpickle
    from ray.exceptions import RayError
except ImportError:
    raise BackendUnavailableError("the ray extra is missing; run `pip install ray`") from None

_PATIENCE = 600.0  # with no worker at all; an autoscaler takes minutes to bring a node
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0


def connect(address: str | None = None) -> None:
    """On the caller's thread, as Ray wants. A connection that the caller has made is used."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise BackendUnavailableError(f"cannot connect to Ray: {error}") from error


def disconnect() -> None:
    ray.shutdown()


class Slot:
    """The actor. Its templates and spare sandboxes last from one job to the next."""

    def prepare(self, known: tuple[Language, ...], setup: Setup) -> str | None:
        """Returns why this node cannot run the batch. It would fail jobs faster than any other."""
        for language in known:
            register_language(language)
        try:
            wait_for(selection.select(selection.candidates(setup.backend), setup.spec))
        except HutchError as error:
            return str(error)
        return None

    def run(self, packed: bytes) -> bytes:
        try:
            return pack_answer(wait_for(pickle.loads(packed).carry_out()))
        except Exception as error:
            return pack_answer(error)


class Cluster:
    """Ray retries nothing here. The dispatcher does, so each job has exactly one outcome."""

    def __init__(self, setup: Setup, concurrency: int | None) -> None:
        connect()
        self._setup = Setup(setup.spec, setup.backend, {}, ())
        cpus, memory = needs(setup.spec.policy)
        cpus = math.ceil(cpus)  # Ray has no fractions above one
        self._slots = concurrency or max(_room_for(cpus, memory), 1)
        actor = ray.remote(num_cpus=cpus, memory=memory, scheduling_strategy="SPREAD")
        self._actor_class: Any = actor(Slot)
        self._actors: set[Any] = set()
        self._idle: list[Any] = []
        self._working = 0
        self._refusals: dict[object, str] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._last_staffed = time.monotonic()
        self._closed = False

    async def start(self) -> int:
        self._changed = asyncio.Event()
        self._hiring = asyncio.Lock()
        for _ in range(self._slots):
            self._fill(None)
        return self._slots

    def slots_for(self, job: Job, order: Order) -> int:
        return 1

    async def run(self, order: Order) -> Answer:
        try:
            packed = cloudpickle.dumps(order)  # type: ignore[no-untyped-call]
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise PolicyError(f"this job cannot be sent to Ray: {error}") from None
        actor = await self._take()
        self._working += 1
        try:
            answer: Answer | Exception = pickle.loads(await actor.run.remote(packed))
        except RayError as error:
            # Its node may have gone. The idle ones there must not use up the next attempts.
            for suspect in (actor, *self._idle):
                self._fill(suspect)
            self._idle.clear()
            raise BackendError(f"a Ray worker was lost: {_last_line(error)}") from None
        finally:
            self._working -= 1
            self._last_staffed = time.monotonic()
        self._offer(actor)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        self._closed = True
        async with self._hiring:
            for chore in self._chores:
                chore.cancel()
        await reactor.in_thread(_dismiss, list(self._actors))

    async def _take(self) -> Any:
        while not self._idle:
            left = self._last_staffed + _PATIENCE - time.monotonic()
            if len(self._refusals) == self._slots:
                reason = next(iter(self._refusals.values()))
                raise BackendUnavailableError(f"no Ray node can run this batch: {reason}")
            if left <= 0 and not self._working:
                raise BackendUnavailableError(
                    f"Ray has had no room for a worker in {_PATIENCE:.0f} s; see `ray status`"
                )
            self._changed.clear()
            alarm = reactor.loop().call_later(max(left, 1), self._changed.set)
            try:
                await self._changed.wait()
            finally:
                alarm.cancel()
        return self._idle.pop()

    def _offer(self, actor: Any) -> None:
        self._idle.append(actor)
        self._changed.set()

    def _fill(self, actor: Any) -> None:
        chore = reactor.background(self._staff(actor))
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    async def _staff(self, actor: Any) -> None:
        """Offer `actor` if it answers, and otherwise a new one once the cluster has room."""
        slot, pause = object(), _FIRST_PAUSE
        while not self._closed:
            is_new = actor is None
            try:
                actor = actor or await self._hire()
                problem = await actor.prepare.remote(languages(), self._setup)
            except Exception as error:
                problem = f"{_last_line(error)}; every node needs the same hutch and Python"
            if not problem:
                self._refusals.pop(slot, None)
                self._offer(actor)
                return
            self._actors.discard(actor)
            await reactor.in_thread(_dismiss, [actor] if actor else [])
            actor = None
            if is_new:
                if slot not in self._refusals:
                    reactor.log.warning("a Ray node cannot run this batch: %s", problem)
                self._refusals[slot] = problem
                self._changed.set()
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    async def _hire(self) -> Any:
        async with self._hiring:
            actor = await reactor.in_thread(self._actor_class.remote)
            self._actors.add(actor)
        return actor


def _room_for(cpus: int, memory: int) -> int:
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return sum(int(min(o.get("CPU", 0) / cpus, o.get("memory", 0) / memory)) for o in offers)


def _dismiss(actors: list[Any]) -> None:
    for actor in actors if ray.is_initialized() else ():
        ray.kill(actor)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
