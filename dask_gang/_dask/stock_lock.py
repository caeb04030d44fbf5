"""Private names of ``distributed.MultiLock``, and of the scheduler's extension behind it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any

from distributed import MultiLock, Scheduler

from dask_gang._dask.patches import Feature, Name, Wrapper, patched

#: Makes a waiting ``acquire`` return True or, given an error, fail.
Wake = Callable[[Exception | None], None]


class _Requests(dict[Hashable, object]):
    """A ``requests_left`` that raises a stored error when a woken waiter reads it to return."""

    def __getitem__(self, id: Hashable) -> object:
        value = super().__getitem__(id)
        if isinstance(value, Exception):
            del self[id]
            raise value
        return value


class StockExtension:
    def __init__(self, scheduler: Scheduler) -> None:
        self._extension = scheduler.extensions["multi_locks"]
        self._teardown = ExitStack()

    def take_over(
        self, on_timeout: Callable[[Hashable], None]
    ) -> Iterator[tuple[Hashable, Sequence[Hashable], int, Wake]]:
        """Empty the extension. Yield its holders, then its waiters: id, names, count and a `Wake`.

        A waiter's coroutine stays where it is, and calls ``on_timeout`` when it gives up.
        """
        extension = self._extension
        requests, left = dict(extension.requests), dict(extension.requests_left)
        first = {name: queue[0] for name, queue in extension.locks.items() if queue}
        extension.locks.clear()
        extension.requests.clear()
        extension.requests_left = _Requests({id: 0 for id in requests if id in extension.events})

        def give_up(original: Callable[..., None], locks: object, id: Hashable) -> None:
            extension.requests_left.pop(id, None)
            on_timeout(id)

        wrappers = {Name.STOCK_GIVE_UP: give_up}
        self._teardown.enter_context(patched(Feature.STOCK_LOCKS, wrappers, on=extension))
        for id in sorted(requests, key=lambda id: left[id] > 0):
            held = [name for name in requests[id] if first.get(name) == id]
            names = list(requests[id]) if left[id] else held
            if names:
                yield id, names, len(held) + left[id], functools.partial(self._wake, id)

    def _wake(self, id: Hashable, error: Exception | None) -> None:
        event = self._extension.events.get(id)
        if event is not None and not event.is_set():
            self._extension.requests_left[id] = error or 0
            event.set()

    def hand_back(self, holders: Mapping[Hashable, Sequence[Hashable]]) -> None:
        self._teardown.close()
        for id, names in holders.items():
            self._extension._request_locks(list(names), id, len(names))

    async def acquire(
        self, names: Sequence[Hashable], id: Hashable, timeout: float | None, count: int
    ) -> bool:
        return bool(await self._extension.acquire(list(names), id, timeout, count))


#: The lock whose ``with`` block is being left, the name of the exit method, and its arguments.
_leaving: ContextVar[tuple[MultiLock, str, tuple[object, ...]] | None] = ContextVar(
    "dask_gang.leaving", default=None
)


def _is_plain(stock: MultiLock) -> bool:
    """Whether the methods that ``with`` calls are Dask's own, and not those of a subclass."""
    methods = "acquire", "release", "locked"
    return all(getattr(type(stock), name) is getattr(MultiLock, name) for name in methods)


def redirecting(
    substitute: Callable[[MultiLock, Any], Any], open_block: Callable[[Any], object]
) -> AbstractContextManager[None]:
    """Let another lock do the work of each ``distributed.MultiLock`` in this process.

    Whenever a stock lock is acquired, ``substitute(stock, its last substitute)`` gives the lock to
    take instead, or None to leave it to Dask. The ``with`` statement of a subclass has to go
    through that subclass's methods, so there ``open_block(substitute)`` follows the ``acquire``.
    """

    def choose(stock: MultiLock) -> Any:
        own = vars(stock)
        ours = substitute(stock, own.get("_dask_gang"))
        if ours is None:
            for name in ("_dask_gang", "release", "locked") if "_dask_gang" in own else ():
                own.pop(name, None)
            return None
        if own.setdefault("_dask_gang", ours) is not ours:
            # Another thread may have just stored an equal substitute, and be waiting with it.
            ours = substitute(stock, own["_dask_gang"])
        own["_dask_gang"] = ours
        if _is_plain(stock):
            # Set the methods on the instance, so that it can be released after the patches are
            # gone.
            own.update(release=ours.release, locked=ours.locked)
        return ours

    def acquire(
        original: Callable[..., Any],
        stock: MultiLock,
        blocking: bool = True,
        timeout: Any = None,
        num_locks: int | None = None,
    ) -> Any:
        if (ours := choose(stock)) is None:
            return original(stock, blocking, timeout, num_locks)
        # For Dask, 0 locks means all of them.
        acquired = ours.acquire(blocking, timeout, num_locks or None)
        if not _is_plain(stock):
            stock._locked = bool(acquired)  # A subclass may look at this.
        return acquired

    def release(original: Callable[..., Any], stock: MultiLock) -> Any:
        if (ours := vars(stock).get("_dask_gang")) is None:
            return original(stock)
        stock._locked = False
        leaving = _leaving.get()
        if leaving is not None and leaving[0] is stock:
            return getattr(ours, leaving[1])(*leaving[2])
        return ours.release()

    def locked(original: Callable[..., Any], stock: MultiLock) -> Any:
        ours = vars(stock).get("_dask_gang")
        return original(stock) if ours is None else ours.locked()

    def entered(stock: MultiLock) -> None:
        if (ours := vars(stock).get("_dask_gang")) is not None and ours.locked():
            open_block(ours)

    def enter(original: Callable[..., Any], stock: MultiLock) -> MultiLock:
        if _is_plain(stock) and (ours := choose(stock)) is not None:
            ours.__enter__()
        else:
            original(stock)
            entered(stock)
        return stock

    async def aenter(original: Callable[..., Any], stock: MultiLock) -> MultiLock:
        if _is_plain(stock) and (ours := choose(stock)) is not None:
            await ours.__aenter__()
        else:
            await original(stock)
            entered(stock)
        return stock

    def leave(original: Callable[..., Any], stock: MultiLock, *exc_info: object) -> Any:
        if _is_plain(stock) and (ours := vars(stock).get("_dask_gang")) is not None:
            return ours.__exit__(*exc_info)
        token = _leaving.set((stock, "__exit__", exc_info))
        try:
            return original(stock, *exc_info)
        finally:
            _leaving.reset(token)

    async def aleave(original: Callable[..., Any], stock: MultiLock, *exc_info: object) -> Any:
        if _is_plain(stock) and (ours := vars(stock).get("_dask_gang")) is not None:
            return await ours.__aexit__(*exc_info)
        token = _leaving.set((stock, "__aexit__", exc_info))
        try:
            return await original(stock, *exc_info)
        finally:
            _leaving.reset(token)

    wrappers: dict[Name, Wrapper] = {
        Name.LOCK_ACQUIRE: acquire,
        Name.LOCK_RELEASE: release,
        Name.LOCK_LOCKED: locked,
        Name.LOCK_ENTER: enter,
        Name.LOCK_AENTER: aenter,
        Name.LOCK_EXIT: leave,
        Name.LOCK_AEXIT: aleave,
    }
    return patched(Feature.GANGS, wrappers)
