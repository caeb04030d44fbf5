"""Finds out whose training a ``distributed.MultiLock`` is for, which its request does not say."""

from __future__ import annotations

from collections.abc import Collection

from dask.typing import Key
from dask.utils import key_split
from distributed import Scheduler

from dask_gang._leases.lease import Lease
from dask_gang._trainers.xgboost import RANK_TASK


def name_trainings(scheduler: Scheduler, locks: Collection[Lease], keys: Collection[Key]) -> None:
    """XGBoost submits one task for each of its workers as soon as it holds their addresses."""
    if len(keys) != 1:
        return
    (key,) = keys
    if key_split(key) != RANK_TASK or (task := scheduler.tasks.get(key)) is None:
        return
    for lease in locks:
        if lease.name is None and not set(task.worker_restrictions or ()).isdisjoint(lease.names):
            lease.name = "XGBoost training"
            lease.submitter = next((client.client_key for client in task.who_wants or ()), None)
