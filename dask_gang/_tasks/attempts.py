"""Isolates the calls of a job that makes several: its retries, or the steps of a `Chain`."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from dask_gang._tasks import thread_locals
from dask_gang._tasks.job import Arguments, Job
from dask_gang._tasks.loop import run_coroutine


def attempt(job: Job, fn: Callable[..., Any], arguments: Arguments) -> Any:
    """Call ``fn`` in the running ``job``, and leave no children, leases or settings behind."""
    return contextvars.copy_context().run(_attempt, job, fn, arguments)


def _attempt(job: Job, fn: Callable[..., Any], arguments: Arguments) -> Any:
    scope = job.tree.enter_scope(job)
    try:
        return run_coroutine(job, fn(*arguments[0], **arguments[1]))
    finally:
        job.cancel_children()
        job.forget_sharing()
        thread_locals.set_aside()
        if scope is not None:
            scope.end()
