"""What the scheduler and workers say and reckon about the declared resources that gangs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_gang._channel.messages import Message
from dask_gang._dask.resources import Task

#: The annotation of a task that may draw on what this gang uses.
DRAWS_ON = "gang-resources"
#: It goes on Dask's own stream, so that no later task can overtake it.
WITHHOLD = "gang-withhold"
#: Sums of fractions are not exact.
SLACK = 1e-9

#: What each gang uses of one worker, by its id.
Withheld = Mapping[str, Mapping[str, float]]


class TasksInTheWay(Message):
    """The running tasks that have what a gang is to use. With none, this worker is clear."""

    gang: str
    keys: Sequence[Key]


class HeldBack(Message):
    """Tasks that a worker would start if it were not for the gangs on it."""

    keys: Sequence[Key]


def gang_of(task: Task) -> object:
    return (task.annotations or {}).get(DRAWS_ON)
