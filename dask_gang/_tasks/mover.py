"""Turns children into Dask tasks, and brings their outcomes back.

The worker's own client holds the futures, so the tasks are released if this worker dies.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import itertools
import logging
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from distributed import Client, Future, KilledWorker

from dask_gang._channel import bridge
from dask_gang._channel.scope import current_block
from dask_gang._channel.worker import Agent
from dask_gang._dask.parking_waits import gently
from dask_gang._dask.worker import client_of, set_current_worker
from dask_gang._errors import GangError
from dask_gang._tasks import moved
from dask_gang._tasks.engine.core import Engine
from dask_gang._tasks.engine.job import Job
from dask_gang._tasks.homes import WorkerHome

logger = logging.getLogger("dask_gang")

#: Short children move together, about this many seconds' worth, to share one round trip.
_BATCH_SECONDS = 0.5
_BATCH_MOST = 32
#: A child that takes less than this is not worth the Dask task.
_TRIVIAL_SECONDS = 0.002
#: A larger call goes straight to its worker, not through the scheduler.
_LARGE_BYTES = 1_000_000
#: With this many of a batch left, the next is sent, so that its worker does not wait in between.
_AHEAD = 3

_Batch = dict[Job, moved.Parcel]
_Trip = concurrent.futures.Future[moved.Outcome]


def _home(job: Job) -> WorkerHome:
    assert isinstance(job.home, WorkerHome)
    return job.home


def _batch_size(first: Job, share: int) -> int:
    """How many to move with ``first``, if each thread's ``share`` of the backlog is this large."""
    seconds = _home(first).seconds.get(first.name)
    if seconds is None:
        return _AHEAD + 2 if share > _BATCH_MOST else 1
    if seconds < _TRIVIAL_SECONDS:
        return 1
    return min(int(_BATCH_SECONDS / seconds), _BATCH_MOST, share)


class Mover:
    def __init__(self, agent: Agent, engine: Engine) -> None:
        self._agent = agent
        self._engine = engine
        # Pickling is users' code, and may be slow.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dask-gang-mover")
        self._offered = 0
        agent.handlers["tasks_give"] = self._give_soon

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def offer(self) -> list[str]:
        """The gangs of the children that could move, with "" for none. Call it under the lock.

        Only children that exist now will be given: a newer one is likely to be asked for at once.
        """
        backlog = self._engine.backlog
        self._offered = backlog.added
        return sorted({_home(job).gang or "" for job in backlog.oldest() if self._may_move(job)})

    def send(self, job: Job, options: Mapping[str, Any]) -> None:
        """Make a Dask task of a child that cannot run in place."""
        self._later(self._send, job, options)

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        def run() -> None:
            set_current_worker(self._agent.worker)
            try:
                function(*args)
            except Exception:
                logger.exception("Failed to move a child")

        with suppress(RuntimeError):  # Closed, and every job cancelled.
            self._thread.submit(contextvars.Context().run, run)

    def _may_move(self, job: Job) -> bool:
        unmovable = _home(job).unmovable
        return not unmovable or job.name not in unmovable

    def _give_soon(self, to: str, ticket: str, gangs: Collection[str], threads: int) -> None:
        self._later(self._give, to, ticket, gangs, threads, self._offered)

    def _give(self, to: str, ticket: str, gangs: Collection[str], threads: int, old: int) -> None:
        """Move children to the idle worker ``to``. The first one's key ends with ``ticket``."""
        batch = self._pack_batch(gangs, threads, old)
        options = {"workers": [to], "allow_other_workers": True}
        trips = self._submit(batch, options, ticket, to) if batch else []
        if not trips:
            self._agent.stream.send("tasks_decline", ticket=ticket)
        elif len(trips) > _AHEAD:
            left = itertools.count(len(trips) - 1, -1)

            def count_down(trip: _Trip) -> None:
                if next(left) == _AHEAD:
                    self._agent.stream.send("tasks_running_out", taker=to, left=_AHEAD)

            for trip in trips:
                trip.add_done_callback(count_down)

    def _pack_batch(self, gangs: Collection[str], threads: int, old: int) -> _Batch:
        def take(suits: Callable[[Job], bool]) -> Job | None:
            with self._engine.lock:
                return self._engine.backlog.take_oldest(suits, old)

        first = take(lambda job: (_home(job).gang or "") in gangs and self._may_move(job))
        if first is None:
            return {}
        size = _batch_size(first, self._engine.backlog.size // threads)

        def is_like_first(job: Job) -> bool:
            return (
                job.home is first.home
                and job.name == first.name
                and job.priority == first.priority
                and job.setting == first.setting
            )

        batch: _Batch = {}
        job: Job | None = first
        while job is not None and (parcel := self._pack(job, optional=True)):
            batch[job] = parcel
            full = len(batch) >= size or len(parcel.call) > _LARGE_BYTES
            job = None if full else take(is_like_first)
        return batch

    def _send(self, job: Job, options: Mapping[str, Any]) -> None:
        if parcel := self._pack(job, optional=False):
            self._submit({job: parcel}, options, uuid.uuid4().hex, None)

    def _pack(self, job: Job, *, optional: bool) -> moved.Parcel | None:
        try:
            return moved.pack(job)
        except BaseException as error:
            self._come_back(job, error, optional)
            return None

    def _submit(
        self, batch: _Batch, options: Mapping[str, Any], token: str, idle: str | None
    ) -> list[_Trip]:
        """Submit like children as one graph. Without ``idle``, they cannot run in place instead."""
        first, optional = next(iter(batch)), idle is not None
        options = {"priority": first.priority, **options}
        tokens = [token, *(uuid.uuid4().hex for _ in range(len(batch) - 1))]
        keys = [f"{first.name}-{token}" for token in tokens]
        parcels = list(batch.values())
        try:
            client = client_of(self._agent.worker)
            current_block.set(first.setting.block)
            with first.setting.annotated():
                works = []
                if idle is not None and len(parcels[-1].call) > _LARGE_BYTES:
                    large = (client, parcels.pop(), keys.pop(), options, idle)
                    works.append(functools.partial(_scatter_and_run, *large))
                if parcels:
                    columns = map(list, zip(*parcels, strict=True))
                    futures = client.map(moved.run_moved, *columns, key=keys, **options)
                    works[:0] = [functools.partial(_fetch, future) for future in futures]
                trips = [bridge.start(client, work) for work in works]
        except Exception as error:
            for job in batch:
                self._come_back(job, error, optional)
            return []
        for job, trip in zip(batch, trips, strict=True):
            job.when_done(trip.cancel)
            trip.add_done_callback(functools.partial(self._later, self._receive, job, optional))
        return list(trips)

    def _receive(self, job: Job, optional: bool, trip: _Trip) -> None:
        if job.done:
            return
        try:
            outcome = trip.result()
        except KilledWorker as error:
            job.finish(error=error)  # In place, it might kill this worker too.
            return
        except BaseException as error:
            self._come_back(job, error, optional)
            return
        _home(job).seconds[job.name] = outcome[2]
        try:
            job.finish(*moved.unpack(outcome, exact=optional))
        except GangError as error:
            _home(job).unmovable.add(job.name)
            problem = f"{job.name} has to run as a Dask task of its own, but {error}"
            self._come_back(job, GangError(problem), optional)

    def _come_back(self, job: Job, error: BaseException, optional: bool) -> None:
        if optional:
            job.pinned = True
            self._engine.add_child(job)
        else:
            job.finish(error=error)


# These run on the client's loop. Cancelling one releases its task, which cancels the descendants.


async def _fetch(future: Future[moved.Outcome]) -> moved.Outcome:
    try:
        return await gently(future.result())  # type: ignore[arg-type]
    finally:
        future.release()


async def _scatter_and_run(
    client: Client, parcel: moved.Parcel, key: str, options: Mapping[str, Any], idle: str
) -> moved.Outcome:
    # Cancelled halfway, scattering would leave data that no future releases.
    call = await asyncio.shield(
        client.scatter(parcel.call, workers=[idle], direct=True, hash=False, timeout=2)
    )
    try:
        return await _fetch(client.submit(moved.run_moved, call, *parcel[1:], key=key, **options))
    finally:
        call.release()
