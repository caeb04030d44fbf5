"""Finds out whose training a ``distributed.MultiLock`` is for, which its request does not say."""

from __future__ import annotations

from collections.abc import Collection

from dask.typing import Key
from distributed import Scheduler

from dask_gang._dask.scheduler import module_of
from dask_gang._leases.lease import Lease
from dask_gang._trainers import xgboost


def name_trainings(scheduler: Scheduler, locks: Collection[Lease], keys: Collection[Key]) -> None:
    """Name each held stock lock whose workers have just been given XGBoost's tasks.

    XGBoost submits one task for each of its workers as soon as it holds their addresses. The tasks
    are recognised by their function's module, because the function's name differs between releases.
    """
    for lease in locks:
        if lease.name is not None or scheduler.workers.keys().isdisjoint(lease.names):
            continue
        for task in filter(None, map(scheduler.tasks.get, keys)):
            where = task.worker_restrictions
            if where and not where.isdisjoint(lease.names) and module_of(task) == xgboost.MODULE:
                lease.name = "XGBoost training"
                lease.submitter = next((c.client_key for c in task.who_wants or ()), None)
                break
