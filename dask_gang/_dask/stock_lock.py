"""Private names of the scheduler extension behind ``distributed.MultiLock``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from distributed import Scheduler

from dask_gang._dask.wrapping import wrapped

#: Makes a waiting ``acquire`` return True or, given an error, fail.
Wake = Callable[[Exception | None], None]


class _Requests(dict[Hashable, Any]):
    """``requests_left``, which a woken waiter reads just before it returns True."""

    def __getitem__(self, id: Hashable) -> Any:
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
    ) -> Iterator[tuple[Hashable, Sequence[Any], int, Wake]]:
        """Empty the extension, and give its holders and then its waiters: id, names and count.

        A waiter's coroutine stays where it is, and calls ``on_timeout`` when it gives up.
        """
        extension = self._extension
        requests, left = dict(extension.requests), dict(extension.requests_left)
        first = {name: queue[0] for name, queue in extension.locks.items() if queue}
        extension.locks.clear()
        extension.requests.clear()
        extension.requests_left = _Requests({id: 0 for id in requests if id in extension.events})

        def give_up(original: Callable[..., None], locks: Any, id: Hashable) -> None:
            extension.requests_left.pop(id, None)
            on_timeout(id)

        # The method's name is misspelt in older releases.
        method = "_retain_locks" if hasattr(extension, "_retain_locks") else "_refain_locks"
        self._teardown.enter_context(wrapped(extension, method, give_up))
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

    def hand_back(self, holders: Mapping[Hashable, Sequence[Any]]) -> None:
        self._teardown.close()
        for id, names in holders.items():
            self._extension._request_locks(list(names), id, len(names))

    async def acquire(
        self, names: Sequence[Any], id: Hashable, timeout: float | None, count: int
    ) -> bool:
        return bool(await self._extension.acquire(list(names), id, timeout, count))
