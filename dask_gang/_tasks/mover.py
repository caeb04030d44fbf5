"""Turns children into Dask tasks, and brings their outcomes back.

The worker's own client holds the futures, so the tasks are released if this worker dies.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import distributed
from distributed import Client, KilledWorker

from dask_gang._channel.worker import Agent
from dask_gang._dask.client import cancel_safely
from dask_gang._dask.worker import client_of, set_current_worker
from dask_gang._errors import GangError
from dask_gang._runtime import clients
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import run_logged
from dask_gang._runtime.scope import current_block
from dask_gang._tasks import moved
from dask_gang._tasks.carrier import State
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.job import Job, countdown
from dask_gang._tasks.messages import BatchRunningOut, GiveChildren, NothingToGive
from dask_gang._tasks.trees import WorkerTree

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
_Fetch = Future[moved.Outcome]


def _tree(job: Job) -> WorkerTree:
    assert isinstance(job.tree, WorkerTree)
    return job.tree


def _kind(job: Job) -> object:
    """Children can be submitted together if this is the same for them."""
    return job.tree, job.name, job.priority, job.inherited


def _batch_size(first: Job, share: int) -> int:
    """How many children to move with ``first``, given each slot's ``share`` of the backlog."""
    seconds = _tree(first).seconds.get(first.name)
    if seconds is None:
        return _AHEAD + 2 if share > _BATCH_MOST else 1
    if seconds < _TRIVIAL_SECONDS:
        return 1
    return min(int(_BATCH_SECONDS / seconds), _BATCH_MOST, share)


class Mover:
    def __init__(self, agent: Agent, engine: Engine) -> None:
        self._agent = agent
        self._engine = engine
        # Pickling runs users' code and may be slow, so it stays off the worker's loop.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dask-gang-mover")
        self._offered = 0

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def offer(self) -> tuple[str, ...]:
        """The gangs of the children that could move, with "" for none. Call it under the lock.

        Only children that exist now will be given: a newer one is likely to be asked for at once.
        """
        self._offered = self._engine.backlog.added
        return tuple(sorted({_tree(job).gang or "" for job in self._movable(self._offered)}))

    def send(self, job: Job) -> None:
        """Make a Dask task of a child that cannot run in place."""
        self._later(lambda: self._submit(self._pack(job), uuid.uuid4().hex, None))

    def give(self, request: GiveChildren) -> None:
        self._later(self._give, request, self._offered)

    def _later(self, function: Callable[..., object], *args: object) -> None:
        context = contextvars.Context()
        context.run(set_current_worker, self._agent.worker)
        with suppress(RuntimeError):  # It has been closed, and every job has been cancelled.
            self._thread.submit(context.run, run_logged, partial(function, *args))

    def _movable(self, among: int) -> Iterator[Job]:
        for job in self._engine.backlog.oldest(among):
            if isinstance(job, Job) and job.name not in _tree(job).unmovable:
                yield job

    def _give(self, request: GiveChildren, offered: int) -> None:
        fetches = self._submit(self._pack_batch(request, offered), request.ticket, request.taker)
        if not fetches:
            self._agent.stream.send(NothingToGive(request.ticket))
        elif len(fetches) > _AHEAD:
            notice = partial(self._agent.stream.send, BatchRunningOut(request.taker, _AHEAD))
            one_done = countdown(len(fetches) - _AHEAD, notice)
            for fetch in fetches:
                fetch.add_done_callback(one_done)

    def _pack_batch(self, request: GiveChildren, offered: int) -> _Batch:
        def take(suits: Callable[[Job], bool]) -> Job | None:
            with self._engine.lock:
                if job := next(filter(suits, self._movable(offered)), None):
                    self._engine.backlog.remove(job, State.OUTSIDE)
                return job

        first = take(lambda job: (_tree(job).gang or "") in request.gangs)
        if first is None:
            return {}
        size = _batch_size(first, self._engine.backlog.size // request.threads)

        batch: _Batch = {}
        job: Job | None = first
        while job is not None and (packed := self._pack(job)):
            batch |= packed
            full = len(batch) >= size or len(packed[job].data) > _LARGE_BYTES
            job = None if full else take(lambda other: _kind(other) == _kind(first))
        return batch

    def _pack(self, job: Job) -> _Batch:
        try:
            return {job: moved.pack(job)}
        except BaseException as error:
            _take_back(job, error)
            return {}

    def _submit(self, batch: _Batch, token: str, idle: str | None) -> list[_Fetch]:
        """Submit children of one kind as one graph, for the ``idle`` worker if there is one."""
        if not batch:
            return []
        first = next(iter(batch))
        options: dict[str, Any] = {"priority": first.priority, **first.options, "retries": 0}
        if idle is not None:
            options.update(workers=[idle], allow_other_workers=True)
        tokens = [token, *(uuid.uuid4().hex for _ in range(len(batch) - 1))]
        keys = [f"{first.name}-{token}" for token in tokens]
        parcels = list(batch.values())
        try:
            client = client_of(self._agent.worker)
            current_block.set(first.inherited.block)
            with dask.annotate(**first.inherited.annotations):
                works = []
                if idle is not None and len(parcels[-1].data) > _LARGE_BYTES:
                    large = (client, parcels.pop(), keys.pop(), options, idle)
                    works.append(partial(_scatter_and_run, *large))
                if parcels:
                    columns = map(list, zip(*parcels, strict=True))
                    futures = client.map(moved.run_moved, *columns, key=keys, **options)
                    works[:0] = [partial(_fetch, future) for future in futures]
                fetches = [clients.start(client, work) for work in works]
        except Exception as error:
            for job in batch:
                _take_back(job, error)
            return []
        for job, fetch in zip(batch, fetches, strict=True):
            job.when_done(fetch.cancel)
            fetch.add_done_callback(partial(self._later, _receive, job))
        return fetches


def _receive(job: Job, fetch: _Fetch) -> None:
    if job.done:
        return
    try:
        outcome = fetch.result()
    except KilledWorker as error:
        job.finish(error=error)  # If it ran in place, it might kill this worker too.
        return
    except BaseException as error:
        _take_back(job, error)
        return
    tree = _tree(job)
    tree.seconds[job.name] = outcome[2]
    try:
        job.finish(*moved.unpack(outcome, exact=tree.can_run(job)))
    except GangError as error:
        tree.unmovable.add(job.name)
        _take_back(job, GangError(f"{job.name} has to run as a Dask task of its own, but {error}"))


def _take_back(job: Job, error: BaseException) -> None:
    """Run a child in place after moving it has failed, or fail it if it cannot run here."""
    if _tree(job).can_run(job):
        job.pinned = True
        job.tree.start(job)
    else:
        job.finish(error=error)


# These run on the client's loop. Cancelling one releases its task, which cancels the descendants.


async def _fetch(future: distributed.Future[moved.Outcome]) -> moved.Outcome:
    try:
        return await cancel_safely(future.result())  # type: ignore[arg-type]
    finally:
        future.release()


async def _scatter_and_run(
    client: Client, parcel: moved.Parcel, key: str, options: Mapping[str, Any], idle: str
) -> moved.Outcome:
    # If it were cancelled halfway, scattering would leave data that no future releases.
    call = await asyncio.shield(
        client.scatter(parcel.data, workers=[idle], direct=True, hash=False, timeout=2)
    )
    try:
        return await _fetch(client.submit(moved.run_moved, call, *parcel[1:], key=key, **options))
    finally:
        call.release()
