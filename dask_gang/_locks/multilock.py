"""`MultiLock`: a drop-in for ``distributed.MultiLock``."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Hashable, Iterable
from numbers import Integral
from types import TracebackType
from typing import Any

from distributed import Client

from dask_gang import _arguments
from dask_gang._arguments import Duration
from dask_gang._channel import bridge, scope
from dask_gang._errors import DeadlockError, WaitTimeoutError
from dask_gang._locks.lease import Lease
from dask_gang._text import listing


class MultiLock:
    """A lock on several names at once: all or nothing.

    It lasts as long as its owner, a client or a task, is part of the cluster. With an
    asynchronous client, use ``await`` and ``async with``.

    Parameters
    ----------
    names
        One name or an iterable of them. A name is a string, bytes, a number or a tuple of these.
    client
        By default the current client at the time of each `acquire`.
    priority
        Higher goes first.
    ttl
        Also end the lease when its owner has been frozen for this long.

    Examples
    --------
    >>> with MultiLock(["table-a", "table-b"]) as lock:  # doctest: +SKIP
    ...     write(fence=lock.token)
    """

    _kind = "lock"

    def __init__(
        self,
        names: Iterable[Hashable] | str,
        client: Client | None = None,
        *,
        priority: float = 0,
        ttl: Duration | None = None,
    ) -> None:
        self.names = self._check_names(names)
        self.priority = _arguments.finite_number(priority, "priority")
        self.ttl = _arguments.duration(ttl, "ttl")
        if self.ttl == 0:
            raise ValueError("ttl must be above zero, or None")
        self._client = bridge.check_client(client)
        # Threads and tasks can share one object, so it can have a lease for each of them.
        self._leases: dict[Lease, Hashable] = {}
        self._entered: set[str] = set()

    @property
    def client(self) -> Client:
        return bridge.find_client(self._client)

    @property
    def held(self) -> tuple[Any, ...]:
        """The names that it holds now."""
        lease = self._own()
        return lease.names if lease is not None and lease.held else ()

    @property
    def token(self) -> int | None:
        """The fencing token of the last `acquire`, until `release`. It grows with every grant."""
        lease = self._own()
        return None if lease is None else lease.token

    def locked(self) -> bool:
        """Whether this object holds its names."""
        return any(lease.held for lease in list(self._leases))

    def acquire(
        self, blocking: bool = True, timeout: Duration | None = None, num_locks: int | None = None
    ) -> Any:
        """Take the names, and return whether that worked.

        Parameters
        ----------
        blocking
            If False, do not wait.
        timeout
            Wait at most this long.
        num_locks
            Take exactly this many of the names; `held` says which. By default all.

        Raises
        ------
        DeadlockError
            If the request would wait for a ``with`` block that it is made in.
        """
        seconds = _arguments.duration(timeout, "timeout")
        if not blocking:
            if timeout is not None:
                raise ValueError("can't specify a timeout for a non-blocking call")
            seconds = 0
        if num_locks is not None:
            num_locks = _arguments.whole_number(num_locks, "num_locks", minimum=1)
            if num_locks > len(self.names):
                raise ValueError(
                    f"num_locks is {num_locks}, but the lock has {len(self.names)} distinct names"
                )
        lease, work = self._request(seconds, num_locks)
        return lease.call(work)

    def release(self) -> Any:
        """Give the names back. Raises `LeaseLostError` if they had been taken away."""
        lease = self._take()
        if bridge.is_asynchronous(lease.client):
            return self._release_async(lease, None)
        return self._release_sync(lease, None)

    def __enter__(self) -> MultiLock:
        lease, work = self._request(None, None)
        try:
            lease.call_sync(work)
            return self._enter(lease)
        except KeyboardInterrupt:
            lease.abandon()
            scope.leave_block([lease.id])
            raise

    async def __aenter__(self) -> MultiLock:
        lease, work = self._request(None, None)
        await lease.call_async(work)
        return self._enter(lease)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lease = self._own()
        try:
            self._release_sync(self._leave(), error)
        except KeyboardInterrupt:
            if lease is not None:
                lease.abandon()
                scope.leave_block([lease.id])
            raise

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._release_async(self._leave(), error)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), priority=self.priority, ttl=self.ttl), (self.names,)

    def __repr__(self) -> str:
        state = f"holds {_show(self.held)}" if self.held else "not held"
        return f"<MultiLock on {_show(self.names)}: {state}>"

    def _check_names(self, names: Any) -> list[Any]:
        if isinstance(names, str | bytes):
            names = [names]
        if not isinstance(names, Iterable):
            raise TypeError(f"names must be a string or an iterable of names, not {names!r}")
        distinct = list(dict.fromkeys(map(_plain, names)))
        if not distinct:
            raise ValueError("a MultiLock needs at least one name")
        return distinct

    def _new_lease(self) -> Lease:
        bridge.step_aside()
        return Lease(self.client, self._kind)

    def _request(self, timeout: float | None, count: int | None) -> tuple[Lease, bridge.Work[bool]]:
        caller = _caller()
        lease = self._new_lease()
        mine = [own for own, holder in list(self._leases.items()) if holder == caller]
        if timeout is None and count is None and any(own.held for own in mine):
            raise DeadlockError(f"{self!r} cannot be acquired again before it is released")

        async def work() -> bool:
            try:
                await lease.acquire(
                    "lock",
                    kind=self._kind,
                    names=self.names,
                    count=count or len(self.names),
                    timeout=timeout,
                    priority=self.priority,
                    ttl=self.ttl,
                )
            except (WaitTimeoutError, DeadlockError) as error:
                if isinstance(error, DeadlockError) and timeout != 0:
                    raise
                return False
            for own in mine:
                if not own.held:
                    self._leases.pop(own, None)
            self._leases[lease] = caller
            return True

        return lease, work

    def _own(self) -> Lease | None:
        """The caller's lease or else, as any thread may release a lock, the oldest one."""
        leases = [item for item in list(self._leases.items()) if item[0].held or item[0].error]
        if len(leases) > 1:
            caller = _caller()
            leases.sort(key=lambda item: (item[1] != caller, not item[0].held))
        return leases[0][0] if leases else None

    def _take(self, lease: Lease | None = None) -> Lease:
        lease = lease or self._own()
        if lease is None or self._leases.pop(lease, None) is None:
            raise ValueError("Lock is not yet acquired")
        return lease

    def _enter(self, lease: Lease) -> MultiLock:
        self._entered.add(lease.id)
        scope.enter_block(lease.id, turn=self._kind == "turn")
        return self

    def _leave(self) -> Lease:
        id = scope.leave_block(self._entered)
        self._entered.discard(id or "")
        return self._take(next((lease for lease in list(self._leases) if lease.id == id), None))

    def _release_sync(self, lease: Lease, error: BaseException | None) -> None:
        lease.release_sync(error)
        lease.raise_if_lost(error)

    async def _release_async(self, lease: Lease, error: BaseException | None) -> None:
        await lease.release_async(error)
        lease.raise_if_lost(error)


def _plain(name: Any) -> Any:
    """The name as it will come back from the scheduler."""
    if name is None or isinstance(name, bool):
        return name
    if isinstance(name, str):
        return str.__str__(name)
    if isinstance(name, bytes):
        return bytes(name)
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    if isinstance(name, Integral) and -(2**63) <= int(name) < 2**64:
        return int(name)
    if isinstance(name, float) and name == name:
        return float(name)
    why = "" if isinstance(name, Hashable) else "the unhashable "
    raise TypeError(
        f"a lock's name must be a string, bytes, a number or a tuple of these, not {why}{name!r}"
    )


def _show(names: Any) -> str:
    return listing([repr(name) for name in names])


def _caller() -> Hashable:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return threading.get_ident(), task, scope.current_scope()
