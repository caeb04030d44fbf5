"""`reserve` and `Gang`."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Coroutine, Iterable, Mapping
from types import TracebackType
from typing import Any, TypeVar

from distributed import Client, Future

from dask_gang._arguments import Duration
from dask_gang._channel import bridge, scope
from dask_gang._errors import GangError
from dask_gang._gangs.client import data, distribute
from dask_gang._gangs.client.block import SUBMISSIONS, give_lightgbm_turns
from dask_gang._gangs.client.request import Request, check_request
from dask_gang._gangs.client.run import Job, run
from dask_gang._locks.lease import GANGS, Lease
from dask_gang._text import listing, plural, printable

T = TypeVar("T")


def reserve(
    size: int | None = None,
    *,
    workers: Iterable[str | int] | str | None = None,
    data: Any = None,
    resources: Mapping[str, float] | None = None,
    strategy: str = "pack",
    exclusive: bool = False,
    priority: float = 0,
    timeout: Duration | None = None,
    fail_fast: bool = False,
    name: str | None = None,
    client: Client | None = None,
) -> Gang:
    """Describe a set of workers, which ``with`` or `Gang.acquire` then takes all at once.

    With none of ``size``, ``workers`` and ``data``, it is all present workers.

    Parameters
    ----------
    size
        Any this many workers.
    workers
        Exactly these addresses or names; with ``size``, any that many of them.
    data
        The workers that hold this persisted collection, these futures, or this tuple of
        collections; with ``size``, they are preferred. Ranks get it as ``rank.parts``.
    resources
        Only workers that have these, such as ``{"GPU": 1}``.
    strategy
        "pack" (on few hosts), "spread" (on many), "strict_pack" or "strict_spread".
    exclusive
        Also keep new ordinary tasks off the members.
    priority
        Higher goes first.
    timeout
        Raise a `GangError` that is also a ``TimeoutError`` after waiting this long.
    fail_fast
        Raise `InfeasibleError` if the cluster cannot meet the request, instead of waiting.
    name
        Shown by `status` and in errors.
    client
        By default the current client.

    Examples
    --------
    >>> with reserve(2) as gang:  # doctest: +SKIP
    ...     DaskXGBRegressor().fit(*gang.distribute(X, y))
    """
    request = check_request(
        size, workers, data, resources, strategy, exclusive, priority, timeout, fail_fast, name
    )
    return Gang(request, bridge.check_client(client))


class Gang:
    """A reservation of workers, made by `reserve`.

    With an asynchronous client, use ``await`` and ``async with``. A pickled copy can use the gang
    while its owner holds it, but cannot release it.

    Attributes
    ----------
    workers
        The members' addresses, in rank order. Empty until it is acquired.
    token
        A fencing token, which grows with every grant. None until it is acquired.
    """

    def __init__(self, request: Request, client: Client | None) -> None:
        self.workers: list[str] = []
        self.token: int | None = None
        self._request = request
        self._client = client
        self._parts = request.parts
        #: None unless it is held, or was lost and has not been released.
        self._id: str | None = None
        #: None in a copy.
        self._lease: Lease | None = None
        self._blocks: list[_Use] = []

    @property
    def name(self) -> str | None:
        return self._request.name

    def acquire(self) -> Any:
        """Wait for the workers, and return the gang. `use` and `release` go with it."""
        lease = self._new_lease()
        return lease.call(lambda: self._acquire(lease))

    def release(self) -> Any:
        """Give the workers back. Raises why the gang was lost, unless a call has said so."""
        lease = self._leave()
        client = bridge.find_client(self._client) if lease is None else lease.client
        if bridge.is_asynchronous(client):
            return self._release_async(lease, None, in_block=False)
        return self._release_sync(lease, None, in_block=False)

    def use(self) -> _Use:
        """A block whose work belongs to the gang. Any thread may enter any number of them."""
        return _Use(self)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``fn(rank, *args, **kwargs)`` on every member at once; return the list of results.

        Dask futures among the arguments arrive as their values. The first exception of any `Rank`
        is raised here, and cancels the others.
        """
        job = Job(fn, args, kwargs)
        lease = self._new_run()
        return lease.call(lambda: self._run(lease, job))

    def distribute(self, *collections: Any) -> Any:
        """Spread arrays or dataframes evenly over the members, with their partitions aligned.

        Returns them persisted: one alone, several as a tuple. The rows keep their order. If the
        gang was reserved without ``data``, the latest of these become ``rank.parts``.
        """
        if not collections:
            raise TypeError("distribute needs at least one array or dataframe")
        sources = [distribute.as_collection(collection) for collection in collections]
        client = self._find_client()
        # Here, not on the client's loop: optimising a dataframe may compute parts of it.
        with self.use():
            sources = distribute.persist_together(client, sources)

        async def work() -> Any:
            with self.use():
                spread = await self._while_held(
                    distribute.distribute(client, self.workers, sources)
                )
            result = spread[0] if len(spread) == 1 else tuple(spread)
            if not self._request.parts.keys:
                parts = data.parts_of(result)
                homes = distribute.homes(self.workers, len(parts.keys))
                self._parts = dataclasses.replace(parts, homes=homes)
            return result

        return bridge.call(client, work)

    def __enter__(self) -> Gang:
        lease = self._new_lease() if self._id is None else None
        try:
            if lease is not None:
                lease.call_sync(lambda: self._acquire(lease))
            return self._enter()
        except BaseException:
            self._abandon()
            raise

    async def __aenter__(self) -> Gang:
        lease = self._new_lease() if self._id is None else None
        try:
            if lease is not None:
                await lease.call_async(lambda: self._acquire(lease))
            return self._enter()
        except BaseException:
            self._abandon()
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._release_sync(self._exit(), error, in_block=True)
        except KeyboardInterrupt:
            self._abandon()
            raise

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._release_async(self._exit(), error, in_block=True)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"workers": self.workers, "token": self.token, "_id": self._id}
        return Gang, (self._request, None), {**state, "_parts": self._parts}

    def __repr__(self) -> str:
        title = "Gang" if self.name is None else f"Gang '{printable(self.name)}'"
        if self._lease is not None and self._lease.error is not None:
            return f"<{title}: {printable(self._lease.error)}>"
        if self._id is None:
            return f"<{title}: {'released' if self.workers else 'not acquired'}>"
        return f"<{title} on {plural(len(self.workers), 'worker')}: {listing(self.workers)}>"

    # Taking

    def _find_client(self) -> Client:
        return bridge.find_client(self._client) if self._lease is None else self._lease.client

    def _new_lease(self) -> Lease:
        if self._lease is not None and self._lease.abandoned:
            self._leave()
        if self._id is not None or (self._lease is not None and self._lease.pending):
            raise GangError(f"{self!r} is acquired already. For more blocks, there is gang.use().")
        bridge.step_aside()
        self._lease = Lease(bridge.find_client(self._client), "gang")
        return self._lease

    async def _acquire(
        self,
        lease: Lease | None = None,
        on_queued: Callable[[], None] | None = None,
        inputs: Iterable[Future[Any]] = (),
    ) -> Gang:
        """``inputs`` are futures that have to finish first, like the data."""
        lease = lease or self._new_lease()
        if lease is not self._lease:
            raise GangError(f"{self!r} is being acquired already")
        request = self._request

        def take_homes(op: str, fields: dict[str, Any]) -> None:
            self._parts = dataclasses.replace(request.parts, homes=fields["homes"])

        lease.state, lease.on_queued, lease.on_message = "starting", on_queued, take_homes
        try:
            futures = [*request.parts.futures, *inputs]
            timeout = await data.wait_at_most(lease, futures, request.timeout)
            await lease.acquire(
                "reserve",
                timeout=timeout,
                name=request.name,
                priority=request.priority,
                size=request.size,
                workers=request.workers,
                parts=request.parts.keys,
                resources=request.resources,
                strategy=request.strategy,
                exclusive=request.exclusive,
                fail_fast=request.fail_fast,
            )
        except BaseException:
            lease.abandon()
            raise
        lease.channel.use(SUBMISSIONS)
        GANGS[lease.id] = lease
        self.workers, self.token, self._id = list(lease.names), lease.token, lease.id
        return self

    # Using

    def _held_id(self) -> str:
        if self._id is None or (self._lease is not None and self._lease.abandoned):
            raise GangError(
                f"{self!r} holds no workers: use it inside 'with reserve(...)', or after acquire()"
            )
        if self._lease is not None:
            self._lease.raise_if_lost()
        return self._id

    def _enter(self) -> Gang:
        block = _Use(self)
        block.__enter__()
        self._blocks.append(block)
        return self

    def _new_run(self) -> Lease:
        id = self._held_id()
        bridge.step_aside()
        lease = Lease(self._find_client(), "run")
        lease.block = scope.Block(lease.block.parent_within(id), id)
        return lease

    async def _run(self, lease: Lease, job: Job, attempt: int = 0) -> list[Any]:
        if job.futures:
            futures = job.futures.values()
            await self._while_held(data.wait_for(lease.client, futures, lease.block.gang))
        return await run(lease, job, self._parts, self.workers, self.name, attempt)

    async def _while_held(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.ensure_future(work)
        lease = self._lease
        if lease is None:
            return await task

        def stop(error: Exception) -> None:
            task.cancel()

        lease.on_lost(stop)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            lease.forget(stop)
        lease.raise_if_lost(None if task.cancelled() else task.exception())
        return task.result()

    # Giving back

    def _exit(self) -> Lease | None:
        self._blocks.pop().leave()
        return None if self._lease is None or self._blocks else self._leave()

    def _abandon(self) -> None:
        if self._lease is not None:
            self._lease.abandon()
            scope.leave_block([self._lease.id])
            self._leave()

    def _leave(self) -> Lease | None:
        """Mark it as released, and return the lease if that is news."""
        id, lease = self._id, self._lease
        if lease is None:
            why = "has not been acquired" if id is None else "is a copy: only its owner releases it"
            raise ValueError(f"{self!r} {why}")
        if id is None:
            return None
        self._id, self._parts = None, self._request.parts
        GANGS.pop(id, None)
        return lease

    async def _release(self) -> None:
        """Give the workers back on the client's loop, and raise nothing."""
        if self._lease is not None and (lease := self._leave()) is not None:
            await lease.release()

    def _release_sync(
        self, lease: Lease | None, error: BaseException | None, in_block: bool
    ) -> None:
        if lease is not None:
            lease.release_sync(error)
            lease.raise_if_unheard(error, in_block)

    async def _release_async(
        self, lease: Lease | None, error: BaseException | None, in_block: bool
    ) -> None:
        if lease is not None:
            await lease.release_async(error)
            lease.raise_if_unheard(error, in_block)


class _Use:
    """One block of a gang, for ``with`` or ``async with``."""

    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._ids: list[str] = []

    def __enter__(self) -> Gang:
        id = self._gang._held_id()
        SUBMISSIONS.__enter__()
        give_lightgbm_turns()
        bridge.step_aside()
        parent = scope.current_block.get().parent_within(id)
        self._ids.append(parent)
        scope.enter_block(parent, gang=id)
        return self._gang

    def leave(self) -> None:
        if self._ids:
            scope.leave_block([self._ids.pop()])
            SUBMISSIONS.__exit__()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.leave()
        if self._gang._lease is not None:
            self._gang._lease.raise_if_unheard(error, in_block=True)

    async def __aenter__(self) -> Gang:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)
