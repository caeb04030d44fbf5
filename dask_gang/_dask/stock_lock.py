"""Private names of ``distributed.MultiLock``, and of the scheduler's extension behind it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from distributed import MultiLock, Scheduler

from dask_gang._dask.patches import Feature, Name, Wrapper, patched

#: Makes a waiting ``acquire`` return True or, given an error, fail.
Wake = Callable[[Exception | None], None]


class _Requests(dict[Hashable, object]):
    """``requests_left``, which a woken waiter reads just before it returns True."""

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
        """Empty the extension, and give its holders and then its waiters: id, names and count.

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


def redirecting(substitute: Callable[[MultiLock, Any], Any]) -> AbstractContextManager[None]:
    """Let another lock do the work of each ``distributed.MultiLock`` in this process.

    Whenever one is taken, ``substitute(stock, its last substitute)`` gives the lock to take
    instead, or None to leave it to Dask.
    """

    def choose(stock: MultiLock) -> Any:
        own = vars(stock)
        ours = substitute(stock, own.get("_dask_gang"))
        if ours is None:
            for name in ("_dask_gang", "release", "locked"):
                own.pop(name, None)
        elif own.setdefault("_dask_gang", ours) is not ours:
            # Another thread may have just put an equal one there, and be waiting with it.
            ours = substitute(stock, own["_dask_gang"])
        if ours is not None:
            # These go on the object, so that it can be released after the patches are gone.
            own.update(_dask_gang=ours, release=ours.release, locked=ours.locked)
        return ours

    def acquire(original: Callable[..., Any], stock: MultiLock, *args: Any, **kw: Any) -> Any:
        ours = choose(stock)
        return original(stock, *args, **kw) if ours is None else ours.acquire(*args, **kw)

    def enter(original: Callable[..., Any], stock: MultiLock) -> MultiLock:
        original(stock) if (ours := choose(stock)) is None else ours.__enter__()
        return stock

    async def aenter(original: Callable[..., Any], stock: MultiLock) -> MultiLock:
        await (original(stock) if (ours := choose(stock)) is None else ours.__aenter__())
        return stock

    def leave(original: Callable[..., Any], stock: MultiLock, *exc_info: object) -> Any:
        if (ours := vars(stock).get("_dask_gang")) is None:
            return original(stock, *exc_info)
        return getattr(ours, original.__name__)(*exc_info)

    wrappers: dict[Name, Wrapper] = {
        Name.LOCK_ACQUIRE: acquire,
        Name.LOCK_ENTER: enter,
        Name.LOCK_AENTER: aenter,
        Name.LOCK_EXIT: leave,
        Name.LOCK_AEXIT: leave,
    }
    return patched(Feature.GANGS, wrappers)
