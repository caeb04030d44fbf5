"""Tasks that wait on tasks.

`api` and `waiting` are what users call. The `engine` package runs calls on greenlets and knows
nothing of the cluster. On a worker, `worker` ties an engine to Dask's tasks and slots, and `mover`
turns children into Dask tasks when `scheduler` finds an idle thread.
"""

from dask_gang._tasks.api import spawn, task
from dask_gang._tasks.waiting import gather

__all__ = ["gather", "spawn", "task"]
