"""Messages and constants for keeping Dask's tasks off the declared resources that gangs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_gang._channel.messages import Message
from dask_gang._dask.resources import Task

#: The annotation with the id of the gang whose share of resources a task may use.
DRAWS_ON = "gang-resources"
#: The operation that tells a worker what to withhold. It is sent on Dask's own stream, so that no
#: later task can overtake it.
WITHHOLD = "gang-withhold"
#: The tolerance for comparing amounts, because sums of floats are not exact.
SLACK = 1e-9

#: The resources that each gang uses on one worker, by the gang's id.
Withheld = Mapping[str, Mapping[str, float]]


class TasksInTheWay(Message):
    """The running tasks that hold resources which a gang needs. With none, the worker is ready."""

    gang: str
    keys: Sequence[Key]


class HeldBack(Message):
    """Tasks that a worker would start if it were not for the gangs on it."""

    keys: Sequence[Key]


def gang_of(task: Task) -> object:
    return (task.annotations or {}).get(DRAWS_ON)
