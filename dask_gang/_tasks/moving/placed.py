"""Runs a child as a Dask task of its own, so that Dask's scheduler places it.

This is for a child that needs certain workers, resources or another gang, or that has been lost
twice with a worker.

The worker's own client holds the future, so the task is released if this worker dies.
"""

from __future__ import annotations

import time
import uuid
from functools import partial
from typing import Any

import dask
import distributed
from dask.typing import Key
from distributed import get_worker

from dask_gang._dask import parking
from dask_gang._dask.client import fetch_when_done
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._hosting import call
from dask_gang._runtime import clients, nests
from dask_gang._runtime.future import Future
from dask_gang._runtime.scope import current_block
from dask_gang._tasks.arguments import without_futures
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.marks import MARK, Mark
from dask_gang._tasks.moving import parcels
from dask_gang._tasks.moving.link import Mover
from dask_gang._tasks.moving.parcels import Outcome
from dask_gang._tasks.trees import WorkerTree, run_body, tree_of, waits_for_hidden_inputs
from dask_gang._tasks.waiting import RESOLVED
from dask_gang._values import payload, pickling
from dask_gang._values.pickling import Frames


def submit(mover: Mover, job: Job) -> None:
    """Submit ``job`` as a Dask task, and finish it with the outcome. Call it on the `Mover`."""
    try:
        if waits_for_hidden_inputs(job):
            return
        client = client_of(get_worker())
        current_block.set(job.inherited.block)
        key = f"{job.name}-{uuid.uuid4().hex}"
        # `run_moved` does the retries itself. It returns an exception as an outcome, so Dask sees
        # no failure.
        options: dict[str, Any] = {"priority": job.priority, **job.options, "retries": 0}
        with dask.annotate(**job.inherited.annotations):
            future = client.submit(run_moved, *_pack(job), key=key, **options)
            fetch = clients.start(client, partial(_fetch, future))
    except BaseException as error:
        tree_of(job).take_back(job, error)
        return
    job.when_done(fetch.cancel)
    fetch.add_done_callback(partial(mover.later, _receive, job))


def _pack(job: Job) -> tuple[bytes, call.Futures, list[Key]]:
    inputs: call.Futures = {}

    def gap(future: distributed.Future[Any]) -> object:
        inputs[name := f"dask-gang-input-{len(inputs)}"] = future
        return call.Gap(name)

    arguments = parcels.arguments_of(job)
    if job.has_futures:
        skip = without_futures(job.shared, RESOLVED)
        arguments = nests.replace(arguments, (distributed.Future,), gap, skip)
    packed = job.fn, arguments, job.inherited, job.retries
    # Futures inside other objects, such as a persisted collection, stay futures.
    inner: call.Futures = {}
    data = pickling.dumps(packed, f"the call of {job.name}", call.leaving_gaps(inner))
    return data, inputs, list(inner)


def run_moved(data: bytes, values: dict[Key, Any], inner_keys: list[Key]) -> Outcome:
    job = current_job()
    if job is None or not isinstance(job.tree, WorkerTree):
        return "unfit", "its worker does not have the dask-gang plugin", 0, False
    start = time.monotonic()
    try:
        futures = {key: parking.future_for(client_of(get_worker()), key) for key in inner_keys}
        job.fn, arguments, job.inherited, job.retries = call.load(data, values | futures)
    except Exception as problem:
        return "unfit", f"the call cannot be unpickled: {payload.describe_error(problem)}", 0, False
    job.tree.origin = job.tree.origin._replace(gang=job.inherited.block.gang)
    current_block.set(job.inherited.block)
    value = error = None
    try:
        with dask.annotate(**job.inherited.annotations):
            value = run_body(job, arguments)
    except BaseException as raised:
        error = raised
    seconds, has_children = time.monotonic() - start, bool(job.spawned)
    kind, result, _, _ = parcels.pack_outcome(value, error, seconds, has_children)
    return kind, result.joined() if isinstance(result, Frames) else result, seconds, has_children


vars(run_moved)[MARK] = Mark.MOVED


async def _fetch(future: distributed.Future[Outcome]) -> Outcome:
    """Fetch the task's outcome. Cancelling this releases the task, which cancels its children."""
    try:
        return await fetch_when_done([future], future.result)  # type: ignore[arg-type]
    finally:
        future.release()


def _receive(job: Job, fetch: Future[Outcome]) -> None:
    if job.done:
        return
    tree = tree_of(job)
    try:
        outcome = fetch.result()
    except distributed.KilledWorker as error:
        job.finish(error=error)  # Run in place, the child might kill this worker too.
    except BaseException as error:
        tree.take_back(job, error)
    else:
        try:
            job.finish(*parcels.unpack_outcome(outcome, exact=tree.can_run(job)))
        except GangError as error:
            text = f"{job.name} has to run as a Dask task of its own, but {error}"
            tree.take_back(job, GangError(text))
