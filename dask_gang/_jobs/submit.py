"""`submit_gang`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from distributed import Client
from typing_extensions import Unpack

from dask_gang import _arguments
from dask_gang._dask.patches import Feature, require
from dask_gang._data.parts import Parts, parts_of
from dask_gang._display.live import open_display
from dask_gang._errors import add_note
from dask_gang._gangs.client.run import pack_ranks
from dask_gang._jobs import identity
from dask_gang._jobs.handle import Job
from dask_gang._jobs.lease import JobLease
from dask_gang._jobs.messages import SubmitJob
from dask_gang._jobs.resuming import check_ranking, open_folder
from dask_gang._reports.callbacks import Callbacks, OnReport
from dask_gang._reports.progress import Progress
from dask_gang._runtime import clients, payload, settings
from dask_gang._spec import OPTIONS, GangSpec, check_spec, shows_options
from dask_gang._storage.store import CheckpointStore

T = TypeVar("T")


@shows_options(GangSpec, keep_rest=True)
def submit_gang(
    fn: Callable[..., T],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    data: Any = None,
    retries: int = 0,
    path: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    resume: bool = False,
    metric: str | None = None,
    mode: Literal["min", "max"] = "min",
    keep: int | None = None,
    progress: bool = False,
    on_report: OnReport | None = None,
    client: Client | None = None,
    **options: Unpack[GangSpec],
) -> Job[T]:
    """Reserve a gang, run ``fn(rank, *args, **kwargs)`` on it and release it, without blocking.

    Parameters
    ----------
    data, on_report, client
        As in `reserve`.
    retries
        After a rank's exception, a stall or a lost worker, run all ranks again on a fresh
        reservation, this many times at most. They get the latest checkpoint.
    path
        A folder that keeps the checkpoints, from which a later call of the same run goes on. A
        plain path is on this machine. A URL, such as ``s3://bucket/run`` or ``file:///nfs/run``, is
        storage that every worker reaches too, and the ranks write to it directly.
    storage_options
        For the fsspec file system of that URL, such as credentials.
    resume
        Go on from the folder even if its run had another function or other values.
    metric, mode, keep
        Keep this many checkpoints beside the latest, one by default: those whose report has the
        lowest or, with "max", the highest value of the metric.
    progress
        Show a live table and curve of the reports, in a terminal or a notebook.
    **options
        The [options of a gang](gangs.md#options).

    Returns
    -------
    Job
        A future of the list of results, with the job's state, attempts, reports and checkpoint.
    """
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {kwargs!r}")
    retries = _arguments.whole_number(retries, "retries", minimum=0)
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, not {_arguments.shown(progress)}")
    try:
        spec = check_spec(options, "submit_gang")
    except TypeError as error:
        if options.keys() - OPTIONS.keys():
            add_note(error, "Keyword arguments for fn go in kwargs={...}.")
        raise
    parts = Parts() if data is None else parts_of(data)
    callbacks = None if on_report is None else Callbacks(on_report)
    clients.check_client(client)
    store, ranking = CheckpointStore(path, storage_options), check_ranking(metric, mode, keep)
    if resume not in (True, False):
        raise TypeError(f"resume must be True or False, not {_arguments.shown(resume)}")
    if resume and path is None:
        raise ValueError("resume=True needs the path to resume from")
    call = pack_ranks(fn, args, kwargs or {})
    require(Feature.GANGS)
    grow_after = None if spec["min_size"] is None else settings.GROW_AFTER.get()
    client, display = clients.find_client(client), open_display(bool(progress))
    record = Progress(callbacks, store, ranking)
    if path is not None:
        open_folder(record, identity.describe(fn, args, kwargs or {}), resume)
    try:
        request = SubmitJob(
            spec,
            parts.keys,
            inputs=list(call.inputs),
            call=call.packed,
            zipped=parts.zipped,
            tables=parts.tables,
            retries=retries,
            grow_after=grow_after,
            storage=(payload.dump(store, "storage_options"), record.prefix)
            if store.is_shared
            else None,
            is_sharded=record.latest is not None and len(record.latest.pieces) > 1,
            has_path=path is not None,
        )
        return Job(JobLease(client, record, request, call, parts), display)
    except BaseException:
        record.close()
        raise
