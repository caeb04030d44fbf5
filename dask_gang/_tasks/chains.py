"""Moves a child together with the only child that needs its result, its *follower*.

In ``spawn(reduce, spawn(load, i))`` nobody but ``reduce`` can ever see what ``load`` returns. So if
``load`` moves, it takes the call of ``reduce`` along, and only that call's result comes back.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask_gang._tasks.attempts import attempt
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Arguments, Job, current_job
from dask_gang._tasks.waiting import RESOLVED

#: A chain has at most this many calls after its first, since they all travel in one message.
_LONGEST = 16


class Follower(NamedTuple):
    """The first child that was given a job's handle."""

    job: weakref.ref[Job]
    #: The user's handle of the first job. The follower is given a separate handle, so this
    #: reference dies when no other code can reach the first job's result.
    handle: weakref.ref[Handle[object]]
    #: The position or the keyword of the handle among the follower's arguments.
    place: int | str


class Chain:
    """Calls ``func``, and then each function of ``rest`` with the previous result at its place.

    The arguments of all the calls are passed to ``__call__`` and not stored here, so that large
    ones are sent like those of any child.
    """

    def __init__(
        self, func: Callable[..., Any], rest: Sequence[tuple[Callable[..., Any], int | str]]
    ) -> None:
        self.func, self.rest = func, rest

    def functions(self) -> list[Callable[..., Any]]:
        return [self.func, *(fn for fn, _ in self.rest)]

    def __call__(self, first: Arguments, *others: Arguments) -> Any:
        job = current_job()
        assert job is not None
        value = attempt(job, self.func, first)
        for (fn, place), arguments in zip(self.rest, others, strict=True):
            if job.done:
                raise asyncio.CancelledError
            value = attempt(job, fn, _with(arguments, place, value))
        return value


def note_follower(job: Job, handle: Handle[object]) -> None:
    """Record ``job`` as the follower of ``handle``'s job, unless that has one already.

    ``handle`` must be the only future among the arguments of ``job``.
    """
    first = handle._job
    if (arguments := job.arguments) is None:
        return
    places: list[tuple[int | str, object]] = [*enumerate(arguments[0]), *arguments[1].items()]
    for place, value in places:
        if value is handle:
            with job.engine.lock:
                if not (job.done or first.done or first.follower):
                    job.arguments = _with(arguments, place, Handle(first))
                    first.follower = Follower(weakref.ref(job), weakref.ref(handle), place)
            return


def take_followers_along(job: Job) -> bool:
    """Turn the unstarted ``job`` into a `Chain` with its followers. Return whether it has any."""
    if job.follower is None or isinstance(job.fn, Chain) or not job.pace.takes_followers:
        return False
    job.share_memos()
    followers: list[Job] = []
    rest, calls, shared = [], [job.arguments], list(job.shared)
    last = job
    while len(followers) < _LONGEST and (link := last.follower) and link.handle() is None:
        if (follower := link.job()) is None or not _may_follow(follower, job):
            break
        follower.share_memos()
        if (arguments := follower.arguments) is None:
            break
        followers.append(last := follower)
        rest.append((follower.fn, link.place))
        calls.append(_with(arguments, link.place, None))
        shared += follower.shared
    with job.engine.lock:
        if not followers or any(other.done for other in (job, *followers)):
            return False
        job.fn, job.arguments, job.shared = Chain(job.fn, rest), (tuple(calls), {}), shared
        for follower in followers:
            follower.is_carried = True
    job.when_done(partial(_pass_on, job, followers))
    last.when_done(job.cancel)
    return True


def _may_follow(follower: Job, job: Job) -> bool:
    """Whether the two calls differ only in their functions and arguments, so can share a job."""
    if follower.parent is not job.parent or follower.inherited is not job.inherited:
        return False
    if follower.options or job.options or not (follower.awaits and follower.pace.movable):
        return False
    return not any(shared.has_futures(RESOLVED) for shared in follower.shared)


def _pass_on(job: Job, followers: Sequence[Job]) -> None:
    for follower in followers:
        follower.cancel() if job.cancelled else follower.finish(job.value, job.error)


def _with(arguments: Arguments, place: int | str, value: object) -> Arguments:
    args, kwargs = arguments
    if isinstance(place, str):
        return args, {**kwargs, place: value}
    return (*args[:place], value, *args[place + 1 :]), kwargs
