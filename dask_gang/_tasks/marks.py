"""How a worker tells which Dask tasks run on a carrier."""

from __future__ import annotations

import enum

from distributed.worker_state_machine import TaskState

from dask_gang._dask import parking
from dask_gang._runtime.shield import MARK as MARK


class Mark(enum.Enum):
    TASK = "task"
    #: The mark of `placed.run_moved`, which runs a child as a Dask task of its own.
    MOVED = "moved"


def mark_of(task: TaskState) -> Mark | None:
    return getattr(parking.function_of(task), MARK, None)
