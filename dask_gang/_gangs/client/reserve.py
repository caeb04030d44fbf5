"""`reserve`."""

from __future__ import annotations

from typing import Any

from distributed import Client
from typing_extensions import Unpack

from dask_gang._data.parts import Parts, parts_of
from dask_gang._gangs.client.gang import Gang
from dask_gang._reports.callbacks import Callbacks, OnReport
from dask_gang._runtime import clients
from dask_gang._spec import GangOptions, check_spec, shows_options


@shows_options(GangOptions)
def reserve(
    size: int | None = None,
    *,
    data: Any = None,
    on_report: OnReport | None = None,
    client: Client | None = None,
    **options: Unpack[GangOptions],
) -> Gang:
    """Describe a set of workers, which ``with`` or `Gang.acquire` then takes all at once.

    With none of ``size``, ``workers`` and ``data``, it is all present workers.

    Parameters
    ----------
    size
        Any this many workers.
    data
        The workers that hold this persisted collection, these futures, or this tuple of
        collections; with ``size``, they are preferred. Ranks get it as ``rank.parts``.
    on_report
        A function that gets each `Rank.report` of rank 0, in order and on a thread of its own.
    client
        By default the current client.
    **options
        The [options of a gang](options.md).

    Notes
    -----
    **Choosing.** Among equal choices, workers that hold the data come first, and then those that
    the fewest others wait for. Paused and retiring workers are not granted. On an empty cluster,
    `reserve()` takes the first worker to join. An unknown worker or strategy is a ``ValueError``,
    and so is an unknown resource, unless no worker declares any.

    **Data.** Each partition of ``data`` goes to one rank. With ``size``, the ranks' numbers of
    partitions differ by one at most. Without it, partitions stay where they are, unless that leaves
    a member with none. The arrays and frames of a tuple that have the same number of rows are
    checked as in `Gang.distribute`, and their partitions must be equally long. Lists of futures are
    paired as they come. The request joins the queue only once its data exists.

    **The block.** Its tasks run on the members until the lease ends, unless another graph has
    already started the same task. A task that is pinned to a non-member fails, as does training on
    a ``DaskDMatrix`` that was built elsewhere. A task of the gang gives up its slot once it waits
    for the cluster, so that the tasks that it waits for can run. When a member is lost, the tasks
    that were pinned to a member fail, and the others are let go.

    A Dask actor that is made in the block is in the gang while that lasts, with the tasks that it
    submits. Blocks of gangs on different clusters may nest, and each counts for the clients of its
    own cluster. A fit of XGBoost or LightGBM needs no block if its data stems from the gang's
    ``data``, from `Gang.distribute` or from anything persisted in the block. LightGBM takes no lock
    by itself, so it is given its turn whenever it is imported. Any other request that waits for a
    gang which the same client holds warns at once.

    A nested `reserve` or `submit_gang` raises `InfeasibleError` if it cannot fit. A sub-lease that
    is still held when the block ends normally keeps its workers until it ends too.

    **Exclusive gangs.** These tasks still run on the members:

    - A task that was already sent there, and the output of a P2P shuffle that had begun. Later
      shuffles use the other workers.
    - What the gang's tasks or ranks depend on.
    - What the block waits for, as in ``earlier.result()``, and what that task has submitted, if it
      can run nowhere else. Polling ``future.done()``, ``progress``, and an ``as_completed`` or
      executor from before the block do not count as waiting. An owner that waits outside the block
      for a task that is kept out gets a warning.
    - What another exclusive gang needs, if it can run nowhere else and the two would wait for each
      other. `status` names such a task.

    **Shares.** Shares are packed onto the fullest workers, so that whole ones stay free. A gang
    without ``uses``, or a lock on the worker's address, takes all of it. A gang inside a share has
    that share, or the part of it that its own ``uses`` says, and neither can be ``exclusive``.

    In a process, ``CUDA_VISIBLE_DEVICES`` has the share's units of the resource ``GPU``, or none.
    Libraries get its threads divided by ``ranks_per_worker``, or one thread if ``uses`` names none.
    ``env`` goes before both. ``xgboost.dask`` and ``lightgbm.dask`` get the share's threads in
    either isolation, unless XGBoost is given a number.

    The gang's own tasks draw on its share, and `status` counts the other tasks that wait for it. A
    gang prefers workers whose tasks leave it room. Otherwise it keeps its workers while the running
    tasks end, and no new task takes its part, unless one of those has seceded or waits for others.
    Its time limit counts from when they have left, and if it is preempted before then it gets no
    grace. A task that holds the resources which its own gang needs gets a `DeadlockError`.

    **Ending early.** A run or gang that outlasts its block keeps the gang's ``time_limit``.
    Releasing a gang that has notice also ends what is still inside it. The settings
    ``gang.time-limit`` and ``gang.idle-timeout`` do not apply to a gang inside another. Dask's
    tasks count as waiting for an idle gang if it is ``exclusive`` or ``uses`` their resources, and
    a request with ``timeout=0`` does not. The gang that has been idle longest ends first. A gang
    from `reserve` never borrows workers, since it would not queue again by itself.

    Examples
    --------
    >>> with reserve(2) as gang:  # doctest: +SKIP
    ...     DaskXGBRegressor().fit(*gang.distribute(X, y))
    """
    return Gang(
        check_spec({"size": size, **options}),
        Parts() if data is None else parts_of(data),
        clients.check_client(client),
        None if on_report is None else Callbacks(on_report),
    )
