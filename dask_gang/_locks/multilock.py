"""`MultiLock`, and two subclasses that do the work of a *stock* ``distributed.MultiLock``.

The subclasses give a stock lock an owner, with which it ends. Inside a gang, a stock lock becomes a
*turn*: a lease within the gang's lease, whose ``with`` block is one training, such as XGBoost's.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import Any, cast
from weakref import WeakValueDictionary

import distributed
from distributed import Client, Future

from dask_gang import _arguments
from dask_gang._arguments import Duration
from dask_gang._channel.client import open_channel_of
from dask_gang._channel.worker import nearest_agent
from dask_gang._dask.patches import SharedPatches
from dask_gang._dask.stock_lock import redirecting
from dask_gang._errors import DeadlockError, WaitTimeoutError
from dask_gang._hosting.processes.printing import PrintingLease
from dask_gang._leases.allocator import Name
from dask_gang._leases.client import ClientLease
from dask_gang._leases.lease import Kind
from dask_gang._locks.messages import AcquireLock
from dask_gang._locks.names import plain
from dask_gang._runtime import clients, scope
from dask_gang._runtime.future import Work
from dask_gang._text import listing, quoted
from dask_gang._trainers.failures import find_cause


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

    Notes
    -----
    A bare string is one name, duplicates count once, and a number has at most 64 bits. A name may
    be nested 100 deep, and have 1,048,576 characters, bytes and items in all, as may a gang's
    ``name``. The settings ``gang.max-names`` and ``gang.max-requests`` limit the names of a request
    and the requests of a client.

    Threads can share one lock, and a pickled copy is a new lock on the same names. ``async with``
    works on any event loop, such as a notebook's.

    The owner is the calling client, task, rank, or actor of a pool or trial. The lease of one of
    Dask's own actors lasts until its worker leaves, and a thread that a task starts locks for the
    worker's client. An owner may sleep or hold the GIL for as long as Dask does not evict it,
    unless there is a ``ttl``, which the client renews in the background. An ordinary task that
    locks gives up its slot for the rest of its run, but keeps its thread and resources.

    Names that are kept for a waiter go only to a higher priority. A request inside the ``with``
    block of a lock or gang is its *child*. It passes any waiter that its parent blocks, directly or
    through others, and counts as passing only its siblings. The block follows context variables, so
    it reaches coroutines but not new threads. A plain `acquire` has no children, so a cycle through
    one shows only in `status`.

    Once the plugin is registered, the requests of ``distributed.MultiLock`` go through the same
    queue, also those from before. Subclasses keep their methods, and whoever knows such a lock's
    ``id`` can still release it. It has an owner if it is taken in a gang's block, on a worker, or
    by a client that has used a lock or gang of ours. Otherwise only its ``release`` or
    `force_release` ends it.

    Examples
    --------
    >>> with MultiLock(["table-a", "table-b"]) as lock:  # doctest: +SKIP
    ...     write(fence=lock.token)
    """

    _kind: Kind = "lock"
    #: The ``id`` of the ``distributed.MultiLock`` whose work this lock does.
    _stock_id: str | None = None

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
        self._client = clients.check_client(client)
        # Threads and tasks can share one object, so it can have a lease for each of them.
        self._leases: dict[ClientLease, Hashable] = {}
        self._entered: set[str] = set()

    @property
    def client(self) -> Client:
        return clients.find_client(self._client)

    @property
    def held(self) -> tuple[Name, ...]:
        """The names that the lock holds now."""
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
    ) -> clients.LaterBool:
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
        return cast("clients.LaterBool", lease.call(work))

    def release(self) -> clients.Later[None]:
        """Give the names back. Raises `LeaseLostError` if they had been taken away."""
        lease = None
        try:
            lease = self._own()
            lease = self._take(lease)
            if clients.is_asynchronous(lease.client):
                return cast("clients.Later[None]", lease.give_back_async(None))
            return cast("clients.Later[None]", lease.give_back_sync(None))
        except KeyboardInterrupt:
            self._abandon(lease)
            raise

    def __enter__(self) -> MultiLock:
        lease, work = self._request(None, None)
        try:
            lease.call_sync(work)
            return self._enter(lease)
        except KeyboardInterrupt:
            self._abandon(lease)
            raise

    async def __aenter__(self) -> MultiLock:
        lease, work = self._request(None, None)
        await lease.call_async(work)
        return self._enter(lease)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lease = None
        try:
            lease = self._own()
            self._leave().give_back_sync(error)
        except KeyboardInterrupt:
            self._abandon(lease)
            raise

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._leave().give_back_async(error)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(type(self), priority=self.priority, ttl=self.ttl), (self.names,)

    def __repr__(self) -> str:
        state = f"holds {_show(self.held)}" if self.held else "not held"
        return f"<MultiLock on {_show(self.names)}: {state}>"

    def _check_names(self, names: object) -> list[Name]:
        if isinstance(names, str | bytes):
            names = [names]
        if not isinstance(names, Iterable):
            shown = _arguments.shown(names)
            raise TypeError(f"names must be a string or an iterable of names, not {shown}")
        distinct = list(dict.fromkeys(map(plain, names)))
        if not distinct:
            raise ValueError("a MultiLock needs at least one name")
        return distinct

    def _new_lease(self) -> ClientLease:
        scope.step_aside()
        return ClientLease(self.client, self._kind)

    def _request(self, timeout: float | None, count: int | None) -> tuple[ClientLease, Work[bool]]:
        caller = _caller()
        lease = self._new_lease()
        mine = [own for own, holder in list(self._leases.items()) if holder == caller]
        if timeout is None and count is None and any(own.held for own in mine):
            raise DeadlockError(f"{self!r} cannot be acquired again before it is released")

        async def work() -> bool:
            try:
                request = AcquireLock(self._kind, self.names, count or len(self.names))
                request.timeout, request.priority, request.ttl = timeout, self.priority, self.ttl
                request.stock_id = self._stock_id
                await lease.acquire(request, STOCK_LOCK)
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

    def _own(self) -> ClientLease | None:
        """The caller's lease, or else the oldest one, since any thread may release a lock."""
        leases = [item for item in list(self._leases.items()) if item[0].held or item[0].error]
        if len(leases) > 1:
            caller = _caller()
            leases.sort(key=lambda item: (item[1] != caller, not item[0].held))
        return leases[0][0] if leases else None

    def _take(self, lease: ClientLease | None = None) -> ClientLease:
        lease = lease or self._own()
        if lease is None or self._leases.pop(lease, None) is None:
            raise ValueError("Lock is not yet acquired")
        return lease

    def _abandon(self, lease: ClientLease | None) -> None:
        """After Ctrl-C, end ``lease``. It is None if the call had not yet looked it up."""
        if lease := lease or self._own():
            lease.abandon()
            scope.leave_block([lease.id])

    def _enter(self, lease: ClientLease) -> MultiLock:
        self._entered.add(lease.id)
        scope.enter_block(lease.id, turn=self._kind == "turn", client=lease.client)
        return self

    def _leave(self) -> ClientLease:
        id = scope.leave_block(self._entered)
        self._entered.discard(id or "")
        return self._take(next((lease for lease in list(self._leases) if lease.id == id), None))


class TurnLease(PrintingLease):
    """A turn's lease. A failed training raises its cause, and not a peer's broken connection."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, "turn")
        #: The tasks that the trainer has pinned during its turn, and the worker of each.
        self.ranks: dict[Future[Any], str] = {}
        #: The functions to call on the client's loop when the turn is over.
        self.cleanups: list[Callable[[], None]] = []
        self._cause: BaseException | None = None
        TURNS[self.id] = self

    def raise_if_unheard(self, passing: BaseException | None, in_block: bool) -> None:
        cause, self._cause, self.ranks = self._cause, None, {}
        super().raise_if_unheard(passing, in_block)
        if cause is not None:
            raise cause

    def finish(self) -> None:
        super().finish()
        while self.cleanups:
            self.cleanups.pop()()

    async def _release_after(self, passing: BaseException | None) -> None:
        if self.ranks:
            self._cause = await find_cause(self, self.ranks, passing)
        await super()._release_after(passing)


#: The turns of this process, by id.
TURNS: WeakValueDictionary[str, TurnLease] = WeakValueDictionary()


class Turn(MultiLock):
    """A stock lock inside a gang. With no names, it takes all the members of the gang."""

    _kind = "turn"

    def _check_names(self, names: object) -> list[Name]:
        return super()._check_names(names) if names else []

    def _new_lease(self) -> ClientLease:
        scope.step_aside()
        return TurnLease(self.client)


class _OwnedLock(MultiLock):
    """A stock lock outside gangs. As in Dask, it keeps its task's slot and opens no block."""

    _kind = "stock"

    def _new_lease(self) -> ClientLease:
        return ClientLease(self.client, self._kind)

    def _enter(self, lease: ClientLease) -> MultiLock:
        return self


def _substitute(stock: distributed.MultiLock, last: MultiLock | None) -> MultiLock | None:
    """Our lock that does the work of ``stock`` from now on, or None to leave that to Dask."""
    if last is not None and last.locked():
        return last
    caller = scope.current_scope()
    has_agent = caller is not None and nearest_agent(caller.worker) is not None
    in_gang = scope.block_for(stock.client).gang is not None
    if stock.names and (has_agent or in_gang or open_channel_of(stock.client) is not None):
        kind = Turn if in_gang else _OwnedLock
        with suppress(TypeError, ValueError):  # Dask also takes names that we do not.
            new = kind(list(stock.names), stock.client)
            # Other threads may be waiting on `last`, so it is kept if it is the same lock.
            lock = last if type(last) is kind and last.names == new.names else new
            lock._stock_id = stock.id if isinstance(stock.id, str) else None
            return lock
    return None


def _open_block(lock: MultiLock) -> None:
    if (lease := lock._own()) is not None:
        lock._enter(lease)


STOCK_LOCK = SharedPatches(functools.partial(redirecting, _substitute, _open_block))


def _show(names: Iterable[Name]) -> str:
    return listing([quoted(name) for name in names])


def _caller() -> Hashable:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return threading.get_ident(), task, scope.current_scope()
