"""Refuses a wait that could never end, because jobs that share handles wait for each other."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dask_gang._errors import DeadlockError
from dask_gang._tasks.job import Job
from dask_gang._text import printable

#: How many jobs of a circle its error names.
_NAMED = 6


def begin_wait(job: Job, others: Collection[Job]) -> None:
    """Note that ``job`` cannot go on without all the ``others``, or raise `DeadlockError`.

    The caller empties ``job.awaits`` when the wait is over.
    """
    # `awaits` is set before the search, so that of two jobs that close a circle at once, at least
    # one sees it.
    job.awaits = others
    try:
        _refuse_circle(job, others)
    except DeadlockError:
        job.awaits = ()
        raise


def circles(job: Job, items: Sequence[Collection[Job]]) -> dict[int, DeadlockError]:
    """An error, by index, for each item that waits for ``job``.

    This is for a wait that needs only some of the items, and so may end in spite of a circle.
    """

    def circle(others: Collection[Job]) -> DeadlockError | None:
        try:
            _refuse_circle(job, others)
        except DeadlockError as error:
            return error
        return None

    if circle([other for item in items for other in item]) is None:
        return {}
    return {index: error for index, item in enumerate(items) if (error := circle(item))}


def _refuse_circle(job: Job, others: Collection[Job]) -> None:
    waiter_of = {}
    waiters = [job]
    for waiter in waiters:
        for other in others if waiter is job else waiter.awaits:
            if (other.awaits or other is job) and not other.done and other not in waiter_of:
                waiter_of[other] = waiter
                waiters.append(other)
        if job in waiter_of:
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
