"""Refuses a wait that could never end, because jobs that share handles wait for each other."""

from __future__ import annotations

from collections.abc import Collection

from dask_gang._errors import DeadlockError
from dask_gang._tasks.job import Job
from dask_gang._text import printable

#: How many jobs of a circle its error names.
_NAMED = 6


def begin_wait(job: Job, others: Collection[Job]) -> None:
    """Note that ``job`` cannot go on without all the ``others``, or raise `DeadlockError`.

    The caller empties ``job.awaits`` when the wait is over.
    """
    # This comes first, so that of two jobs that close a circle at once, at least one sees it.
    job.awaits = others
    waiter_of = {}
    waiters = [job]
    for waiter in waiters:
        for other in waiter.awaits:
            if other.awaits and not other.done and other not in waiter_of:
                waiter_of[other] = waiter
                waiters.append(other)
        if job in waiter_of:
            job.awaits = ()
            raise DeadlockError(_describe(job, waiter_of))


def _describe(job: Job, waiter_of: dict[Job, Job]) -> str:
    circle = [job, waiter_of[job]]
    while circle[-1] is not job:
        circle.append(waiter_of[circle[-1]])
    names = [printable(member.name) for member in reversed(circle)]
    if len(names) > _NAMED:
        names[_NAMED - 2 : -1] = ["..."]
    text = f"tasks wait for each other's handles in a circle: {' -> '.join(names)}."
    if any(member.has_futures for member in circle):
        text += (
            " A child waits for every handle in the lists, tuples and dicts among its arguments, "
            "and a shared memo has those of its own ancestors. Keep the memo in a closure, or in "
            "an attribute of an object."
        )
    return text
