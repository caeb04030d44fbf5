"""How a worker tells which Dask tasks run on a carrier."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, TypeVar

from distributed.worker_state_machine import TaskState

from dask_gang._dask import parking

F = TypeVar("F", bound=Callable[..., Any])

# An attribute of the function, so that it survives pickling by value and `functools.wraps`.
_ATTRIBUTE = "_dask_gang_task"


class Mark(enum.Enum):
    TASK = "task"
    #: A child of a task on another worker.
    MOVED = "moved"


def marked(function: F, mark: Mark) -> F:
    setattr(function, _ATTRIBUTE, mark)
    return function


def mark_of(task: TaskState) -> Mark | None:
    return getattr(parking.function_of(task), _ATTRIBUTE, None)
