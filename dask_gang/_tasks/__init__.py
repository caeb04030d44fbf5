"""Tasks that wait on tasks.

Users call `api` and `waiting`. Each call becomes a `job` in one of the `trees`, with its own copy
of its arguments from `snapshots`. The `engine` runs it on a greenlet of a `carrier` thread, which
is free for others while the job is *parked*.
`worker` ties an engine to Dask's tasks and slots. When `scheduler` finds an idle slot elsewhere,
children from the `backlog` go there by way of `moving`. `reporting` and `census` keep count.
"""

from dask_gang._tasks.api import spawn, task
from dask_gang._tasks.completion import as_completed, wait
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.thread_locals import register_thread_local
from dask_gang._tasks.waiting import gather

__all__ = ["Handle", "as_completed", "gather", "register_thread_local", "spawn", "task", "wait"]
