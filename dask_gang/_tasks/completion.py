"""`wait` and `as_completed`: they wait for some of many items, and park as `gather` does."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar, cast

from distributed import Future

from dask_gang import _arguments
from dask_gang._dask.futures import clients_on
from dask_gang._errors import DeadlockError, WaitTimeoutError
from dask_gang._readiness.nests import AnyFuture, futures_in, is_one_future
from dask_gang._readiness.watch import FuturesWatch
from dask_gang._runtime.loops import Callback, running_loop
from dask_gang._runtime.waiting import Subscribe
from dask_gang._tasks.cycles import circles
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.waiters import await_all, await_children, wait_for_all, wait_for_children
from dask_gang._tasks.waiting import caller_awaits
from dask_gang._text import plural

T = TypeVar("T")


class _Wait(NamedTuple):
    event: Subscribe
    timeout: float | None
    #: The children without which the event cannot happen.
    needs: Sequence[Job]


class Outcome(tuple[list[T], list[T]]):
    """What `wait` returns. It is awaitable, so ``await wait(...)`` works with any client."""

    __slots__ = ()

    @property
    def done(self) -> list[T]:
        return self[0]

    @property
    def pending(self) -> list[T]:
        return self[1]

    def __await__(self) -> Generator[Any, None, Outcome[T]]:
        yield from ()
        return self


def wait(
    items: Iterable[T], *, count: int | None = None, timeout: _arguments.Duration | None = None
) -> Outcome[T]:
    """Wait until ``count`` of the items are ready, or until ``timeout`` has passed.

    It moves no data, raises none of the items' errors and cancels nothing. Inside a `task`, the
    wait holds no thread. Await the call in an ``async def`` task, with an asynchronous client, and
    for asyncio futures of the running loop.

    Parameters
    ----------
    items
        Each is anything that `is_ready` takes.
    count
        How many to wait for. By default all of them.

    Returns
    -------
    done, pending
        Two lists, each in the order of ``items``. More than ``count`` may be done, and after a
        timeout fewer.

    Notes
    -----
    Like `as_completed`, it goes through a dict's keys, and raises ``TypeError`` if only its values
    are futures. In a coroutine with a synchronous client it blocks even if it is awaited, which
    `ready` and ``async for`` do not.

    Examples
    --------
    >>> done, pending = wait([spawn(ask, server) for server in servers], count=1, timeout="2s")
    """
    seconds = _arguments.duration(timeout, "timeout")
    if count is not None:
        count = _arguments.whole_number(count, "count", minimum=0)
    listed = _listed(items)
    if count is not None and count > len(listed):
        raise ValueError(f"count is {count}, and only {plural(len(listed), 'item')} can be ready")
    needed = len(listed) if count is None else count
    futures = [futures_in(item) for item in listed]

    def outcome() -> Outcome[T]:
        both: Outcome[T] = Outcome(([], []))
        for item, inside in zip(listed, futures, strict=True):
            both[not all(future.done() for future in inside)].append(item)
        return both

    def waits() -> Generator[_Wait, None, Outcome[T]]:
        # A Dask future becomes pending again if its result is lost, so the wait may be repeated.
        clock = _Deadline(seconds)
        while len((now := outcome()).done) < needed and clock.left() != 0:
            if len(stuck := _stuck(futures, seconds)) > len(listed) - needed:
                raise stuck.popitem()[1]
            needs = _jobs(chain(*futures)) if needed == len(listed) else ()
            with closing(_Arrivals(futures)) as arrivals:
                yield _Wait(partial(arrivals.when, needed), clock.left(), needs)
        return now

    return cast("Outcome[T]", _run_async(waits()) if _is_awaited(futures) else _run(waits()))


def as_completed(
    items: Iterable[T], *, timeout: _arguments.Duration | None = None
) -> Completions[T]:
    """Yield each of the items when it is ready, with ``for`` or ``async for``.

    It moves no data and raises none of the items' errors. Inside a `task`, the waits hold no
    thread. It lets go of each item that it has yielded.

    Parameters
    ----------
    items
        Each is anything that `is_ready` takes.
    timeout
        The time for all of them, from this call.

    Raises
    ------
    TimeoutError
        From the iterator, if no further item is ready once the timeout has passed.
    """
    return Completions(_listed(items), _arguments.duration(timeout, "timeout"))


class Completions(Generic[T]):
    """What `as_completed` returns."""

    def __init__(self, items: Sequence[T], seconds: float | None) -> None:
        futures = [futures_in(item) for item in items]
        self._loops = _loops_of(futures)
        self._clock = _Deadline(seconds)
        self._total = len(items)
        self._items = dict(enumerate(items))
        self._stuck = _stuck(futures, seconds)
        self._arrivals = _Arrivals(futures)

    def __del__(self) -> None:
        with suppress(AttributeError):  # The constructor may have refused the items.
            self._arrivals.close()

    def __iter__(self) -> Completions[T]:
        return self

    def __aiter__(self) -> Completions[T]:
        return self

    def __next__(self) -> T:
        for item in _run(self._next(blocks=True)):
            return item
        raise StopIteration

    async def __anext__(self) -> T:
        for item in await _run_async(self._next(blocks=False)):
            return item
        raise StopAsyncIteration

    def _next(self, blocks: bool) -> Generator[_Wait, None, list[T]]:
        """Yield the waits for the next item. Return ``[item]``, or ``[]`` if none is left."""
        while True:
            # The count is read first, so that an item that arrives from here on ends the wait
            # below.
            arrived = self._arrivals.count()
            with suppress(IndexError):
                return [self._items.pop(self._arrivals.unseen.popleft())]
            if arrived == self._total:
                return []
            if (left := self._clock.left()) == 0:
                raise WaitTimeoutError(
                    f"timed out after {self._clock.seconds:g} s waiting for "
                    f"{self._total - arrived:,} of {plural(self._total, 'item')}"
                )
            if blocks and (loop := running_loop()) and (loop in self._loops or clients_on(loop)):
                raise TypeError("this would block the event loop of the items: use 'async for'")
            if self._stuck and self._items.keys() <= self._stuck.keys():
                raise next(iter(self._stuck.values()))
            needs = _jobs(futures_in([*self._items.values()])) if len(self._items) == 1 else ()
            yield _Wait(partial(self._arrivals.when, arrived + 1), left, needs)


class _Arrivals:
    """Notes the index of each item as it becomes ready, on whichever thread that happens."""

    def __init__(self, futures: Sequence[list[AnyFuture]]) -> None:
        self.unseen: deque[int] = deque()
        self._all: list[int] = []
        self._waiters: dict[Callback, int] = {}
        self._watches: list[FuturesWatch] = []
        try:
            for index, inside in enumerate(futures):
                self._watches.append(FuturesWatch(inside, partial(self._arrive, index)))
        except BaseException:
            self.close()
            raise

    def count(self) -> int:
        return len(self._all)

    def when(self, count: int, callback: Callback) -> Callback:
        """Call ``callback`` once ``count`` items have arrived. This is a `Subscribe` function."""
        self._waiters[callback] = count
        self._wake()
        return partial(self._waiters.pop, callback, None)

    def close(self) -> None:
        while self._watches:
            self._watches.pop().cancel()

    def _arrive(self, index: int) -> None:
        self.unseen.append(index)
        self._all.append(index)
        self._wake()

    def _wake(self) -> None:
        for callback, count in self._waiters.copy().items():
            if len(self._all) >= count and self._waiters.pop(callback, None) is not None:
                callback()


class _Deadline:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._start = time.monotonic()

    def left(self) -> float | None:
        if self.seconds is None:
            return None
        return max(0, self.seconds - (time.monotonic() - self._start))


def _run(waits: Generator[_Wait, None, T]) -> T:
    """Do each wait that the generator asks for, and return its value."""
    with closing(waits):
        try:
            while True:
                event, timeout, needs = next(waits)
                if needs and timeout is None:
                    wait_for_all(needs, event)
                else:
                    wait_for_children(event, timeout)
        except StopIteration as end:
            return cast("T", end.value)


async def _run_async(waits: Generator[_Wait, None, T]) -> T:
    with closing(waits):
        try:
            while True:
                event, timeout, needs = next(waits)
                if needs and timeout is None:
                    await await_all(needs, event)
                else:
                    await await_children(event, timeout)
        except StopIteration as end:
            return cast("T", end.value)


def _jobs(futures: Iterable[AnyFuture]) -> list[Job]:
    return [future._job for future in futures if isinstance(future, Handle)]


def _stuck(futures: Sequence[list[AnyFuture]], seconds: float | None) -> dict[int, DeadlockError]:
    """An error, by index, for each item that waits for the calling task and so cannot end."""
    job = current_job()
    # Only a wait in a job's main coroutine is sure to keep that job from ending.
    if (
        job is None
        or seconds is not None
        or (job.can_await() and job.main is not asyncio.current_task())
    ):
        return {}
    return circles(job, [_jobs(inside) for inside in futures])


def _listed(items: Iterable[T]) -> list[T]:
    # Iterating over an array or a frame would give rows or column names, which are always ready.
    if is_one_future(items):
        return [cast("T", items)]
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise TypeError(f"items must be a list of futures or handles, not {items!r}")
    if isinstance(items, Mapping) and not futures_in([*items]) and futures_in([*items.values()]):
        raise TypeError("the futures are the values of this dict: pass its values() or items()")
    return list(items)


def _loops_of(futures: Sequence[list[AnyFuture]]) -> set[asyncio.AbstractEventLoop]:
    return {f.get_loop() for f in chain(*futures) if isinstance(f, asyncio.Future)}


def _is_awaited(futures: Sequence[list[AnyFuture]]) -> bool:
    if (loop := running_loop()) is None:
        return False
    owners = {future.client for future in chain(*futures) if isinstance(future, Future)}
    return loop in _loops_of(futures) or caller_awaits(owners, any(futures))
