"""A child as a Dask task: how the call and its outcome travel, and what runs at the other end."""

from __future__ import annotations

import pickle
import time
from typing import Any, Literal, NamedTuple

import dask
from dask.typing import Key
from distributed import Future, get_worker

from dask_gang._dask import parking
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._hosting import call
from dask_gang._runtime import nests, payload
from dask_gang._runtime.scope import current_block
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.marks import MARK, Mark
from dask_gang._tasks.trees import WorkerTree, run_body
from dask_gang._tasks.waiting import RESOLVED

#: A kind, what goes with it, and the seconds that the call took. "unfit" means that the call or
#: its outcome could not travel, and comes with the reason.
Outcome = tuple[Literal["value", "error", "unfit"], Any, float]


class Parcel(NamedTuple):
    """The arguments of `run_moved`."""

    data: bytes
    #: The futures among the arguments, by the name of their gap. The child gets their values.
    inputs: call.Futures
    #: Futures inside other objects, such as a persisted collection. They stay futures.
    inner_keys: list[Key]


def pack(job: Job) -> Parcel:
    """Raises if the call cannot be pickled, or a handle among its arguments has failed."""
    inputs: call.Futures = {}

    def substitute(future: Handle[object] | Future[Any]) -> object:
        if isinstance(future, Handle):
            if not future._job.done:
                raise TypeError(f"{future!r} was put among the arguments after the spawn")
            return future._job.outcome()
        inputs[name := f"dask-gang-input-{len(inputs)}"] = future
        return call.Gap(name)

    arguments = nests.replace(job.arguments, RESOLVED, substitute)
    # A subtree runs its siblings in the opposite order to the one that it was left over from.
    # So a long spine, whichever side it is on, moves once and is then unrolled in place.
    packed = (job.fn, arguments, job.inherited, job.retries, not job.backwards)
    data, inner = call.dump(packed, f"the call of {job.name}")
    return Parcel(data, inputs, list(inner))


def run_moved(data: bytes, values: dict[Key, Any], inner_keys: list[Key]) -> Outcome:
    job = current_job()
    if job is None or not isinstance(job.tree, WorkerTree):
        return "unfit", "its worker does not have the dask-gang plugin", 0
    start = time.monotonic()
    try:
        futures = {key: parking.future_for(client_of(get_worker()), key) for key in inner_keys}
        packed = call.load(data, values | futures)
        job.fn, arguments, job.inherited, job.retries, job.backwards = packed
    except Exception as error:
        return "unfit", f"the call cannot be unpickled: {payload.describe_error(error)}", 0
    job.tree.gang = job.inherited.block.gang
    try:
        current_block.set(job.inherited.block)
        with dask.annotate(**job.inherited.annotations):
            value = run_body(job, arguments)
    except BaseException as error:
        return "error", (payload.dump_error(error), type(error).__name__), time.monotonic() - start
    seconds = time.monotonic() - start
    try:
        data, futures = call.dump(value, "its result")
    except (TypeError, ValueError) as error:
        return "unfit", str(error), seconds
    if futures:
        return "unfit", "its result holds futures, which end with the task", seconds
    return "value", data, seconds


vars(run_moved)[MARK] = Mark.MOVED


def unpack(outcome: Outcome, *, exact: bool) -> tuple[Any, BaseException | None]:
    """The child's result and exception. Raises `GangError` if they did not arrive intact.

    Without ``exact``, an exception that could not be pickled comes as a stand-in with its text.
    """
    kind, data, _ = outcome
    if kind == "unfit":
        raise GangError(data)
    if kind == "error":
        error = payload.load_error(data[0])
        if exact and type(error).__name__ != data[1]:
            raise GangError("its exception cannot be pickled")
        return None, error
    try:
        return pickle.loads(data), None
    except Exception as error:
        raise GangError(f"its result cannot be unpickled: {error}") from error
