"""The task annotations by which client, scheduler and workers talk about a gang's tasks."""

from dask_gang._runtime.scope import GANG_ANNOTATION

#: The id of the gang in whose block the task was submitted.
GANG = GANG_ANNOTATION
#: The id of the turn in whose block the task was submitted.
TURN = "gang-turn"
#: The member on which `Gang.distribute` wants this partition.
HOME = "gang-home"
#: Set by the scheduler on a task that is pinned to one member: the lease that waits for its end.
PINNED = "gang-pinned"
#: Set by the scheduler on a trainer's rank that is to run in a child: the fields of its `Isolate`.
PROCESS = "gang-process"
#: The name of the executor that such a task has in Dask's own annotation, "executor".
EXECUTOR = "dask-gang"
