"""A child as a Dask task: how the call and its outcome travel, and what runs at the other end."""

from __future__ import annotations

import time
from typing import Any, Literal, NamedTuple

from dask.typing import Key
from distributed import Future, get_worker

from dask_gang import _nests
from dask_gang._channel import payload
from dask_gang._dask import parking
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.marks import MARK, Mark
from dask_gang._tasks.trees import WorkerTree, call
from dask_gang._tasks.waiting import FUTURES

#: "unfit" means that the call or its outcome could not travel, and comes with the reason.
Outcome = tuple[Literal["value", "error", "unfit"], Any, float]


class _Dependency:
    """Stands for the value of a future among the arguments."""

    def __init__(self, index: int) -> None:
        self.index = index


class Parcel(NamedTuple):
    call: bytes
    #: The futures among the arguments. The child gets their values.
    dependencies: list[Future[Any]]
    #: Futures inside other objects, such as a persisted collection. They stay futures.
    inner_keys: list[Key]


def pack(job: Job) -> Parcel:
    """Raises if the call cannot be pickled, or a handle among its arguments has failed."""
    dependencies: list[Future[Any]] = []

    def substitute(future: Handle[Any] | Future[Any]) -> Any:
        if isinstance(future, Handle):
            return future._job.outcome()
        dependencies.append(future)
        return _Dependency(len(dependencies) - 1)

    arguments = job.arguments
    if job.has_futures:
        arguments = _nests.replace(arguments, FUTURES, substitute)
    inner: dict[Key, Future[Any]] = {}
    # A subtree runs its siblings in the opposite order to the one that it was left over from.
    # So a long spine, whichever side it is on, moves once and is then unrolled in place.
    packed = (job.fn, arguments, job.inherited, not job.tree.backwards)
    return Parcel(payload.dump(packed, f"the call of {job.name}", inner), dependencies, list(inner))


def run_moved(packed: bytes, values: list[Any], inner_keys: list[Key]) -> Outcome:
    job = current_job()
    if job is None:
        return "unfit", "its worker does not have the dask-gang plugin", 0
    start = time.monotonic()
    try:
        futures = {key: parking.future_for(client_of(get_worker()), key) for key in inner_keys}
        job.fn, arguments, job.inherited, job.tree.backwards = payload.load(packed, futures)
    except Exception as error:
        return "unfit", f"the call cannot be unpickled: {payload.describe_error(error)}", 0
    if values:
        arguments = _nests.replace(arguments, (_Dependency,), lambda x: values[x.index])
    assert isinstance(job.tree, WorkerTree)
    job.tree.gang = job.inherited.block.gang
    try:
        value = call(job, arguments)
    except BaseException as error:
        return "error", (payload.dump_error(error), type(error).__name__), time.monotonic() - start
    return _packed_value(value, time.monotonic() - start)


setattr(run_moved, MARK, Mark.MOVED)


def _packed_value(value: Any, seconds: float) -> Outcome:
    futures: dict[Key, Future[Any]] = {}
    try:
        data = payload.dump(value, "its result", futures)
    except (TypeError, ValueError) as error:
        return "unfit", str(error), seconds
    if futures:
        return "unfit", "its result holds futures, which end with the task", seconds
    return "value", data, seconds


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
        return payload.load(data), None
    except Exception as error:
        raise GangError(f"its result cannot be unpickled: {error}") from error
