"""Tasks that wait on tasks.

Users call `api`, `waiting` and `completion`. Each call of a task or child becomes a `job` (which
has nothing to do with the jobs of `submit_gang`). The jobs under one Dask task, rank, actor or
direct call form one of the `trees`. `callers` serves the code that spawns children without being a
job. A child gets its own copy of its arguments from `snapshots`.

The `engine` runs each job on a greenlet of a `carrier` thread. A job that waits is *parked*: its
greenlet is suspended, and the thread is free for other jobs. A *slot* is a worker's capacity to run
one Dask task, and an *ordinary* task is a Dask task without ``@task``. `worker` ties an engine to
Dask's tasks and slots.

Children that have not started are in the `backlog`. They run *in place*, on their parent's worker,
unless `scheduler` finds an idle slot elsewhere, where they go by way of `moving`. `reporting` and
`census` count the jobs for the status and for retiring workers.
"""

from dask_gang._tasks.api import spawn, task
from dask_gang._tasks.completion import as_completed, wait
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.thread_locals import register_thread_local
from dask_gang._tasks.waiting import gather

__all__ = ["Handle", "as_completed", "gather", "register_thread_local", "spawn", "task", "wait"]
