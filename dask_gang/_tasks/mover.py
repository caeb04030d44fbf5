"""Turns children into Dask tasks, and brings their outcomes back.

The worker's own client holds the futures, so the tasks are released if this worker dies.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import logging
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from distributed import Client, KilledWorker

from dask_gang._channel import bridge
from dask_gang._channel.scope import current_block
from dask_gang._channel.worker import Agent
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


def _home(job: Job) -> WorkerHome:
    assert isinstance(job.home, WorkerHome)
    return job.home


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
        self._later(self._send, job, options, uuid.uuid4().hex, None)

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

        def take() -> Job | None:
            with self._engine.lock:
                return self._engine.backlog.take_oldest(
                    lambda job: (_home(job).gang or "") in gangs and self._may_move(job), old
                )

        options = {"workers": [to], "allow_other_workers": True}
        first = take()
        if first is None or not self._send(first, options, ticket, to):
            self._agent.stream.send("tasks_decline", ticket=ticket)
            return
        seconds = _home(first).seconds.get(first.name, 0)
        if seconds > _TRIVIAL_SECONDS:
            share = self._engine.backlog.size // threads
            for _ in range(min(int(_BATCH_SECONDS / seconds), _BATCH_MOST, share) - 1):
                if (job := take()) is None:
                    break
                self._send(job, options, uuid.uuid4().hex, to)

    def _send(self, job: Job, options: Mapping[str, Any], token: str, idle: str | None) -> bool:
        """Return whether the task is on its way. Without ``idle``, there is no running in place."""
        try:
            parcel = moved.pack(job)
            client = client_of(self._agent.worker)
            options = {"priority": job.priority, **options, "key": f"{job.name}-{token}"}
            current_block.set(job.setting.block)
            with job.setting.annotated():
                trip = bridge.start(client, functools.partial(_run, client, parcel, options, idle))
        except BaseException as error:
            self._come_back(job, error, idle)
            return False
        job.when_done(trip.cancel)
        trip.add_done_callback(lambda trip: self._later(self._receive, job, trip, idle))
        return True

    def _receive(
        self, job: Job, trip: concurrent.futures.Future[moved.Outcome], idle: str | None
    ) -> None:
        if job.done:
            return
        try:
            outcome = trip.result()
        except KilledWorker as error:
            job.finish(error=error)  # In place, it might kill this worker too.
            return
        except BaseException as error:
            self._come_back(job, error, idle)
            return
        _home(job).seconds[job.name] = outcome[2]
        try:
            job.finish(*moved.unpack(outcome, exact=idle is not None))
        except GangError as error:
            _home(job).unmovable.add(job.name)
            problem = f"{job.name} has to run as a Dask task of its own, but {error}"
            self._come_back(job, GangError(problem), idle)

    def _come_back(self, job: Job, error: BaseException, idle: str | None) -> None:
        if idle is None:
            job.finish(error=error)
        else:
            logger.debug("%s runs in place: %s", job.name, error)
            job.pinned = True
            self._engine.add_child(job)


async def _run(
    client: Client, parcel: moved.Parcel, options: Mapping[str, Any], idle: str | None
) -> moved.Outcome:
    """On the client's loop. Cancelling it releases the task, which cancels its descendants."""
    held = []
    try:
        call: Any = parcel.call
        if idle is not None and len(call) > _LARGE_BYTES:
            # Cancelled halfway, it would leave data that no future releases.
            call = await asyncio.shield(
                client.scatter(call, workers=[idle], direct=True, hash=False, timeout=2)
            )
            held.append(call)
        future = client.submit(
            moved.run_moved, call, parcel.dependencies, parcel.inner_keys, **options
        )
        held.append(future)
        del call, parcel
        outcome: moved.Outcome = await future
        return outcome
    finally:
        for future in held:
            future.release()
