"""`submit_gang` and `submit_driver`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

from distributed import Client
from typing_extensions import Unpack

from dask_gang import _arguments
from dask_gang._dask.patches import Feature, require
from dask_gang._data.parts import Parts, parts_of
from dask_gang._display.live import open_display
from dask_gang._errors import add_note
from dask_gang._gangs.client.launch import launch_arguments, pack_launch
from dask_gang._gangs.client.run import pack_ranks
from dask_gang._hosting.call import pack
from dask_gang._hosting.processes.script import WithLogLevels
from dask_gang._jobs import detaching, driving, identity
from dask_gang._jobs.attached import AttachedJob
from dask_gang._jobs.handle import Job
from dask_gang._jobs.lease import JobLease
from dask_gang._jobs.messages import Keeping, SubmitJob
from dask_gang._jobs.remote import watcher_of
from dask_gang._jobs.resuming import check_folder, check_ranking, open_folder
from dask_gang._jobs.store import mark
from dask_gang._reports.callbacks import Callbacks, OnReport
from dask_gang._reports.progress import Progress, Ranking
from dask_gang._runtime import clients, settings
from dask_gang._spec import OPTIONS, GangSpec, check_spec, code_folder, shows_options
from dask_gang._storage.store import CheckpointStore
from dask_gang._values import payload
from dask_gang._values.bytecode import require_loadable

T = TypeVar("T")


@shows_options(GangSpec, keep_rest=True)
def submit_gang(
    fn: Callable[..., T] | Sequence[object],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    data: Any = None,
    retries: int = 0,
    detach: bool = False,
    cwd: str | os.PathLike[str] | None = None,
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
) -> Job[list[T]]:
    """Reserve a gang, run ``fn(rank, *args, **kwargs)`` on it and release it, without blocking.

    Parameters
    ----------
    fn
        A function, or the words of a program as in `Gang.launch`.
    data, on_report, client
        As in `reserve`.
    retries
        After a rank's exception, a stall or a lost worker, run all ranks again on a fresh
        reservation, this many times at most. They get the latest checkpoint.
    detach
        Let the job outlive this client. The call returns once the scheduler has all that it needs.
    cwd
        For a program, as in `Gang.launch`.
    path
        A folder that keeps the checkpoints, from which a later call of the same run goes on. A
        plain path is on this machine, and a detached job's workers must see it too. A URL, such as
        ``s3://bucket/run`` or ``file:///nfs/run``, is storage that every worker reaches, and the
        ranks write to it directly.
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
        The [options of a gang](options.md).

    Returns
    -------
    Job
        A future of the list of results, with the job's state, attempts, reports and checkpoint.

    Notes
    -----
    **Retries.** A member that is lost before the ranks have begun costs no retry, up to five times
    in a row. With ``min_size``, an attempt first lets the ranks of the last one stop, for at most
    ``gang.drain.grace``, and the job grows once more workers have been free for
    ``gang.grow-after``.

    With ``workers``, a retry goes on with those that are left if ``size`` or ``min_size`` allows
    it. Otherwise it waits until a lost one is back under the same name or address, as one is that
    its nanny restarts. After ``timeout`` it raises a `WorkerLostError` that is also a
    ``TimeoutError``. If all were given by address and there is no ``timeout``, the loss is final.

    **Data.** A job with a ``size``, ``min_size`` or ``path`` gives partition ``i`` to member
    ``i % size``. Any job may have to move when a worker ends, so the workers hash the inputs
    before each attempt, and a change is a ``ValueError``. Each partition of an array or frame in
    ``data`` must have the rows of the first attempt, in an order that may change only in all
    collections alike. Futures in ``data`` must have equal values, and those that cannot be pickled
    are refused once they are lost. Futures of arrays and frames among the arguments must have the
    same rows in the same order.

    **Stalls.** Ranks get 60 s more to start and to import libraries, and waiting for inputs is no
    silence. Nor is the longest time that one checkpoint took to be stored during a silence. Further
    ones do count, so that a rank which gives them all the time cannot hide a peer that hangs. A
    program is watched from when one of its ranks calls `current_rank`, which all of them then have
    to do.

    **Reports.** Errors of ``on_report`` are logged. The result waits up to 3 s for it to catch up,
    after which it goes on in the background. The result also waits for the job's processes to end,
    and an exit that fails raises `RankExitError`.

    **The path.** The call raises `CheckpointError`, and changes nothing, if another run is using a
    folder of this machine, or if the folder is damaged, out of reach or from a newer release. A
    damaged file at a URL is named when a rank reads it. The next run removes what a killed one has
    left over, except for the parts of an unfinished upload to S3, which need a lifecycle rule of
    the bucket.

    A run is known by the function's name and source, and by those of the functions, decorators and
    classes of its module that it uses. Without a source, the bytecode counts. So does what it reads
    from a module of yours, such as ``config.RATE``, and the numbers, text, paths, dates and enums
    among its arguments, globals and closure, also inside lists, dicts, sets, dataclasses, partials
    and ``argparse`` namespaces. So do the modules of yours whose functions or classes it uses, with
    all that those import, and the YAML and TOML files that those values name. A program is known by
    its words, and by the scripts, modules and such files that they name on this machine.

    Comments, layout, installed modules, a time that this process has read from the clock, and the
    gang's options are not compared. Nor are arrays, futures, ``data`` and the state of other
    objects: an unchanged script may well draw those at random, and must be able to resume.

    **Detached jobs.** The scheduler keeps the job's Dask futures, and a waiting job needs no
    process. The job is in no gang, even if it is submitted in a gang's block. It fails at its start
    if its members do not see its ``path``. If the scheduler's disk is full, a new job is refused,
    and a running one fails at its next report, checkpoint or result.

    **The working directory.** The snapshot follows links, and obeys the ``.gitignore`` files of the
    repository above the folder too. Its limit is ``gang.working-dir.max-size``. Each gang gets a
    fresh copy on each host, which its ranks there share and which goes with the gang, except for
    the files that they have written.
    """
    is_program = _check_call(fn, args, kwargs, cwd)
    retries = _arguments.whole_number(retries, "retries", minimum=0)
    if progress is not None:
        _arguments.flag(progress, "progress")
    _arguments.flag(detach, "detach")
    _arguments.flag(resume, "resume")
    try:
        spec = check_spec(
            {**options, "isolation": "process"} if is_program else options, "submit_gang"
        )
    except TypeError as error:
        if options.keys() - OPTIONS.keys():
            add_note(error, "Keyword arguments for fn go in kwargs={...}.")
        raise
    parts = Parts() if data is None else parts_of(data)
    callbacks = None if on_report is None else Callbacks(on_report)
    clients.check_client(client)
    store, ranking = CheckpointStore(path, storage_options), check_ranking(metric, mode, keep)
    if resume and path is None:
        raise ValueError("resume=True needs the path to resume from")
    if is_program and data is not None:
        raise ValueError("a program takes no data. Let it read its rows itself.")
    function = cast("Callable[..., T]", fn)
    call = pack_launch(fn, cwd, spec) if is_program else pack_ranks(function, args, kwargs or {})
    require(Feature.GANGS)
    clients.require_pickle(client := clients.find_client(client), "the results of a job")
    require_loadable(client, fn, args, kwargs)
    display = open_display(bool(progress))
    request = SubmitJob(spec, parts.keys, list(call.inputs), call=call.packed, retries=retries)
    request.zipped, request.tables, request.program = parts.zipped, parts.tables, is_program
    request.grow_after = None if spec["min_size"] is None else settings.GROW_AFTER.get()
    facts: dict[str, str] = {}
    if path is not None and is_program:
        words, directory, *_ = launch_arguments(fn, cwd, spec)
        facts = identity.describe_program(words, code_folder(spec) / directory)
    elif path is not None:
        facts = identity.describe(function, args, kwargs or {}, code_folder(spec))
    request.path = None if path is None else str(store.shared())
    if detach:
        request.keeping = _keeping(store, facts, resume, ranking)
        return detaching.detach(client, request, call, parts.futures, callbacks, display)
    record = Progress(callbacks, store, ranking)
    if path is not None:
        open_folder(record, facts, resume)
    try:
        if store.is_shared:
            request.storage = payload.dump(store, "storage_options"), record.prefix
        request.is_sharded = record.is_sharded
        request.covered = 0 if record.latest is None else record.latest.covered
        watcher = watcher_of(client)
        job = AttachedJob(JobLease(client, record, request, call, parts), display)
        watcher.jobs[job.id] = job
        return job
    except BaseException:
        record.close()
        raise


def submit_driver(
    fn: Callable[..., T] | Sequence[object],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    name: str | None = None,
    working_dir: str | os.PathLike[str] | None = None,
    env: Mapping[str, object] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    workers: Iterable[str | int] | str | None = None,
    resources: Mapping[str, float] | None = None,
    timeout: _arguments.Duration | None = None,
    time_limit: _arguments.Duration | None = None,
    client: Client | None = None,
) -> Job[T]:
    """Run ``fn(*args, **kwargs)`` or a program as a client of this cluster, in a detached job.

    The driver has a process on a worker, and reserves nothing itself. ``Client()`` and
    ``get_client()`` reach this cluster there. Its gangs, pools and futures end with it.

    Parameters
    ----------
    fn, cwd, client
        As in `submit_gang`. Dask futures among the arguments arrive as their values, and persisted
        collections as they are.
    retries
        After its exception or the loss of its worker, start it again, this many times at most.
    name, working_dir, env, timeout, time_limit
        As the [options of a gang](options.md).
    workers, resources
        It runs on one of these workers, and on one that declares these amounts.

    Returns
    -------
    Job
        A future of what the function returns.

    Notes
    -----
    An adaptive cluster scales up for a driver and keeps its worker. A worker has at most
    ``gang.jobs.drivers-per-worker`` of them, and further ones wait. The driver's log also has the
    output of its gangs, trials and pools, while a job that it submits has a log of its own.
    """
    is_program = _check_call(fn, args, kwargs, cwd)
    retries = _arguments.whole_number(retries, "retries", minimum=0)
    place = {"workers": workers, "resources": resources, "size": 1, "timeout": timeout}
    process = {"isolation": "process", "working_dir": working_dir, "env": env}
    spec = check_spec({**place, **process, "name": name, "time_limit": time_limit})
    if is_program:
        call = pack(driving.drive_program, launch_arguments(fn, cwd, spec), None, "command")
    else:
        _arguments.function(fn, "fn")
        whole = fn, args, dict(kwargs or {})
        call = pack(WithLogLevels(driving.drive), whole, None, "fn or one of its arguments")
    require(Feature.GANGS)
    request = SubmitJob(spec, (), list(call.inputs), call=call.packed, retries=retries)
    request.program, request.is_driver = is_program, True
    clients.require_pickle(client := clients.find_client(client), "the results of a driver")
    require_loadable(client, fn, args, kwargs)
    return detaching.detach(client, request, call)


def _check_call(fn: object, args: Sequence[object], kwargs: object, cwd: object) -> bool:
    """Check the arguments that describe the call, and return whether ``fn`` is a program."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {kwargs!r}")
    is_program = isinstance(fn, list | tuple)
    if is_program and (args or kwargs):
        raise TypeError("the arguments of a program go into its list of words")
    if cwd is not None and not is_program:
        raise TypeError("cwd is for programs. To run a function in a folder, use working_dir.")
    return is_program


def _keeping(
    store: CheckpointStore, facts: Mapping[str, str], resume: bool, ranking: Ranking
) -> Keeping:
    location, found = None, ""
    if not store.in_memory:
        check_folder(store := store.shared(), facts, resume)
        location, found = payload.dump(store, "storage_options"), mark(store)
    return Keeping(
        location, found, facts, bool(resume), (ranking.metric, ranking.mode, ranking.keep)
    )
