"""`reserve` and `Gang`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from os import PathLike
from types import TracebackType
from typing import Any, Literal, TypeVar, cast

from distributed import Client, Future

from dask_gang._arguments import Duration
from dask_gang._channel.client import ask_scheduler, open_channel_of
from dask_gang._channel.messages import handles
from dask_gang._dask.patches import Feature, require
from dask_gang._data import distribute, sources
from dask_gang._data.check import DataCheck
from dask_gang._data.parts import Parts
from dask_gang._display.report import Report
from dask_gang._errors import GangError
from dask_gang._gangs import messages
from dask_gang._gangs.client import origins
from dask_gang._gangs.client.block import (
    SUBMISSIONS,
    check_copy,
    check_copy_async,
    give_lightgbm_turns,
)
from dask_gang._gangs.client.inputs import wait_at_most
from dask_gang._gangs.client.launch import pack_launch
from dask_gang._gangs.client.request import Request, check_request, check_training
from dask_gang._gangs.client.run import RunLease, pack_ranks
from dask_gang._gangs.client.terms import with_terms
from dask_gang._hosting.call import Call
from dask_gang._hosting.isolation import check_isolation
from dask_gang._hosting.processes.messages import IsolateGang
from dask_gang._leases.client import GANGS, ClientLease
from dask_gang._leases.messages import Preempting
from dask_gang._leases.own_gangs import OWN_GANGS, OwnGang
from dask_gang._locks.multilock import STOCK_LOCK, interrupt_turns
from dask_gang._reports.callbacks import Callbacks, OnReport
from dask_gang._reports.progress import Progress
from dask_gang._runtime import clients, scope
from dask_gang._runtime.clients import Later, LaterList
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
    isolation: str | None = None,
    env: Mapping[str, object] | None = None,
    ranks_per_worker: int = 1,
    min_size: int | None = None,
    stall_timeout: Duration | None = None,
    on_report: OnReport | None = None,
    uses: Mapping[str, float] | None = None,
    preemptible: bool = False,
    idle_timeout: Duration | None = None,
    account: str | None = None,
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
    isolation
        "process" runs ranks in child processes of the members, where they can be killed, and
        "thread" on the members' own threads. By default the setting ``gang.isolation``.
    env
        Environment variables for those processes.
    ranks_per_worker
        How many processes `Gang.run` starts on each member.
    min_size
        Take as many workers as are free, from this many up to ``size``.
    stall_timeout
        A run raises `StalledError` if one of its ranks makes no report and no collective for this
        long.
    on_report
        It is called with each `Rank.report` of rank 0, in order and on a thread of its own.
    uses
        Take only this much of each member's threads and declared resources, such as
        ``{"threads": 2, "GPU": 1}``. Gangs whose shares fit run on a worker together.
    preemptible
        Give way to a higher priority: `Gang.preempted` turns true, and after
        ``gang.preemption.grace`` the gang ends with `PreemptedError`.
    idle_timeout
        End the gang if it has done nothing for this long while somebody waits for its workers.
        By default the scheduler's setting ``gang.idle-timeout``.
    account
        Who is charged under ``gang.order: fair``. By default the user's login name.

    Examples
    --------
    >>> with reserve(2) as gang:  # doctest: +SKIP
    ...     DaskXGBRegressor().fit(*gang.distribute(X, y))
    """
    request = check_request(
        size, workers, data, resources, strategy, exclusive, priority, timeout, fail_fast, name
    )
    request = dataclasses.replace(
        request, isolation=check_isolation(isolation, env, ranks_per_worker)
    )
    request = with_terms(request, uses, preemptible, idle_timeout, account)
    gang = Gang(check_training(request, min_size, stall_timeout), clients.check_client(client))
    gang._callbacks = None if on_report is None else Callbacks(on_report)
    return gang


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
        #: What the ranks get: ``rank.parts`` under None, and ``rank.datasets``.
        self._data: dict[str | None, Parts] = {}
        self._data_check = DataCheck(request.parts)
        #: It is None unless the gang is held, or was lost and has not been released.
        self._id: str | None = None
        #: A copy has none.
        self._lease: _GangLease | None = None
        self._blocks: list[_Use] = []
        #: The owner's ``on_report``, and what the latest run has reported. Copies get neither.
        self._callbacks: Callbacks | None = None
        self._progress: Progress | None = None

    @property
    def name(self) -> str | None:
        return self._request.name

    @property
    def reports(self) -> list[dict[str, Any]]:
        """The metrics that rank 0 of the latest `run` has reported."""
        return [] if self._progress is None else list(self._progress.reports)

    @property
    def checkpoint(self) -> Any:
        """A copy of the last checkpoint of the latest `run`, or None."""
        return None if self._progress is None else self._progress.checkpoint

    @property
    def preempted(self) -> bool:
        """Whether it has to give way soon, or has had to. Only its owner knows, and its ranks."""
        return self._lease is not None and self._lease.preempted

    def acquire(self) -> _LaterGang:
        """Wait for the workers, and return the gang. `use` and `release` go with it."""
        lease = self._new_lease()
        return cast("_LaterGang", lease.call(lambda: self._hold(lease, in_block=False)))

    def release(self) -> Later[None]:
        """Give the workers back. Raises why the gang was lost, unless a call has said so."""
        lease = self._leave()

        async def release_async() -> None:
            if lease is not None:
                await lease.give_back_async(None)

        if clients.is_asynchronous(self._find_client()):
            return cast("Later[None]", release_async())
        if lease is not None:
            lease.give_back_sync(None)
        return cast("Later[None]", None)

    def use(self) -> _Use:
        """A block whose work belongs to the gang. Any thread may enter any number of them."""
        return _Use(self)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> LaterList[T]:
        """Call ``fn(rank, *args, **kwargs)`` on every member at once; return the list of results.

        Dask futures among the arguments arrive as their values. The first exception of any `Rank`
        is raised here, and cancels the others.
        """
        # A caller that blocks until the end cannot change the arguments, so they need no copy.
        blocks = self._lease is not None and not clients.is_asynchronous(self._lease.client)
        call = pack_ranks(fn, args, kwargs, snapshot=not blocks)
        progress = Progress(self._callbacks)
        progress.begin()
        lease, self._progress = self._new_run(progress), progress

        async def work() -> list[T]:
            try:
                return await self._run(lease, call)
            finally:
                await progress.catch_up()

        return cast("LaterList[T]", lease.call(work))

    def launch(
        self, command: Sequence[object], *, cwd: str | PathLike[str] | None = None
    ) -> Later[None]:
        """Run a program once for each rank, with the variables that torchrun sets.

        "python" stands for each worker's own interpreter. The first rank to exit with a code other
        than 0 raises `RankExitError`, and the others are stopped.

        Parameters
        ----------
        command
            Its words, such as ``["python", "train.py", "--epochs", "3"]``.
        cwd
            The directory to run in. By default the caller's, on workers that have it.
        """
        call = pack_launch(command, cwd, self._request.isolation.env)
        lease = self._new_run(Progress(self._callbacks))
        lease.program = True

        async def work() -> None:
            await self._run(lease, call)

        return cast("Later[None]", lease.call(work))

    def stacks(self) -> LaterList[str]:
        """Where each rank of a run, program or trainer is now, as text, in rank order."""
        client, question = self._find_client(), messages.GetStacks(self._held_id())

        async def ask() -> list[str]:
            return list(await ask_scheduler(client, question))

        return cast("LaterList[str]", clients.call(client, ask))

    def distribute(
        self,
        *collections: Any,
        shuffle: bool = False,
        seed: int | None = None,
        groups: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Any:
        """Spread arrays or dataframes evenly over the members, with their partitions aligned.

        Returns them persisted: one alone, several as a tuple. Rows belong together by position, and
        keep their order. If Dask may have ordered them differently for two of the collections, it
        raises a ``ValueError`` that shows what to call instead.

        Parameters
        ----------
        shuffle, seed
            Mix the rows over all members, the same way for every collection. The same ``seed``
            gives the same mix of the same partitions on a gang of the same size.
        groups
            An id for each row. A group stays in one piece, within one partition, and ``shuffle``
            mixes whole groups.
        drop_remainder
            Drop the last few rows, so that every member has the same number.
        name
            Ranks get them as ``rank.datasets[name]``. Without a name they become ``rank.parts``,
            unless the gang was reserved with ``data``.
        """
        order = distribute.check_order(collections, shuffle, seed, groups, drop_remainder)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        client = self._find_client()
        with self.use():
            loaded = sources.load(client, self._ranks(), order.inputs)

        async def work() -> Any:
            with self.use():
                spread, parts = await self._while_held(
                    distribute.distribute(client, self._ranks(), order, loaded)
                )
            if name is not None or not self._request.parts.keys:
                self._data[name] = parts
            return spread[0] if len(spread) == 1 else tuple(spread)

        return clients.call(client, work)

    def group_sizes(self, ids: Any) -> Any:
        """The number of rows of each group, as ``DaskLGBMRanker.fit`` takes them for ``group``.

        ``ids`` is a result of ``distribute(..., groups=...)``. The array has the same partitions.
        """
        checked = distribute.check_ids(ids)
        client = self._find_client()
        with self.use():
            (loaded,) = sources.load(client, self.workers, [checked])

        async def work() -> Any:
            with self.use():
                return await self._while_held(distribute.group_sizes(client, loaded))

        return clients.call(client, work)

    def __enter__(self) -> Gang:
        lease = self._new_lease() if self._id is None else None
        try:
            if lease is not None:
                lease.call_sync(lambda: self._hold(lease, in_block=True))
            (block := _Use(self)).__enter__()
            self._blocks.append(block)
            return self
        except BaseException:
            self._abandon()
            raise

    async def __aenter__(self) -> Gang:
        lease = self._new_lease() if self._id is None else None
        try:
            if lease is not None:
                await lease.call_async(lambda: self._hold(lease, in_block=True))
            await (block := _Use(self)).__aenter__()
            self._blocks.append(block)
            return self
        except BaseException:
            self._abandon()
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if lease := self._exit():
                lease.give_back_sync(error, in_block=True)
        except KeyboardInterrupt:
            self._abandon()
            raise

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if lease := self._exit():
            await lease.give_back_async(error, in_block=True)

    def __reduce__(self) -> tuple[object, ...]:
        state = {"workers": self.workers, "token": self.token, "_id": self._id}
        return Gang, (self._request, None), {**state, "_data": self._data}

    def __repr__(self) -> str:
        title = "Gang" if self.name is None else f"Gang '{printable(self.name)}'"
        if self._lease is not None and self._lease.error is not None:
            return f"<{title}: {printable(self._lease.error)}>"
        if self._id is None:
            return f"<{title}: {'released' if self.workers else 'not acquired'}>"
        return f"<{title} on {plural(len(self.workers), 'worker')}: {listing(self.workers)}>"

    def _repr_html_(self) -> str:
        channel = self._lease and open_channel_of(self._lease.client)
        page = channel.page(self._lease.id) if channel and self._lease else None
        return Report(repr(self)[1:-1], [], page=page).html()

    # Taking

    def _find_client(self) -> Client:
        return clients.find_client(self._client) if self._lease is None else self._lease.client

    def _new_lease(self) -> _GangLease:
        if self._lease is not None and self._lease.abandoned:
            self._leave()
        if self._id is not None or (self._lease is not None and self._lease.pending):
            raise GangError(f"{self!r} is acquired already. For more blocks, there is gang.use().")
        require(Feature.GANGS)
        scope.step_aside()
        self._lease = _GangLease(clients.find_client(self._client), "gang")
        return self._lease

    async def _hold(self, lease: _GangLease, *, in_block: bool) -> Gang:
        """`_acquire` for the user's own code, which may wait for something before it releases."""
        await self._acquire(lease)
        await self._check_data(may_repeat=False)
        if lease.held:
            OWN_GANGS[lease.id] = OwnGang(lease, self.name, in_block, self._request.exclusive)
            keys = [future.key for future in self._request.parts.futures]
            origins.remember(lease.client, keys, [lease.id])
        return self

    async def _acquire(
        self,
        lease: _GangLease | None = None,
        on_queued: Callable[[], None] | None = None,
        inputs: Iterable[Future[Any]] = (),
    ) -> Gang:
        """``inputs`` are futures that have to finish first, like the data."""
        lease = lease or self._new_lease()
        if lease is not self._lease:
            raise GangError(f"{self!r} is being acquired already")
        request = self._request
        lease.state, lease.on_queued = "starting", on_queued
        try:
            futures = [*request.parts.futures, *inputs]
            message = messages.Reserve(
                request.size,
                request.workers,
                request.parts.keys,
                request.resources,
                request.strategy,
                request.exclusive,
                request.fail_fast,
                min_size=request.min_size,
                wanted=request.wanted,
                uses=request.uses,
                preemptible=request.preemptible,
                idle_timeout=request.idle_timeout,
                account=request.account,
                name=request.name,
                priority=request.priority,
                timeout=await wait_at_most(lease, futures, self._prepare("gang"), request.timeout),
            )
            await lease.acquire(message, STOCK_LOCK)
            if request.isolation.kind == "process":
                await lease.channel.ask(IsolateGang(lease.id, *request.isolation[1:]))
        except BaseException:
            lease.abandon()
            raise
        lease.channel.use(SUBMISSIONS)
        GANGS[lease.id] = lease
        self._data = {None: dataclasses.replace(request.parts, homes=tuple(lease.homes))}
        self.workers, self.token, self._id = list(lease.names), lease.token, lease.id
        return self

    async def _check_data(self, *, may_repeat: bool) -> None:
        """It follows the grant, since its tasks could wait for the gang that this one preempts."""
        if len(self._request.parts.tables) < 2:
            return
        try:
            with self.use():
                await self._while_held(self._data_check.run(self._find_client(), may_repeat))
        except BaseException:
            await self._release()
            raise

    # Using

    def _held_id(self) -> str:
        if self._id is None or (self._lease is not None and self._lease.abandoned):
            raise GangError(
                f"{self!r} holds no workers: use it inside 'with reserve(...)', or after acquire()"
            )
        if self._lease is not None:
            self._lease.raise_if_lost()
        return self._id

    def _new_run(self, progress: Progress) -> RunLease:
        id = self._held_id()
        scope.step_aside()
        return RunLease(self._find_client(), id, self._ranks(), progress)

    def _ranks(self) -> list[str]:
        """The member of each rank."""
        each = self._request.isolation.ranks_per_worker
        return [address for address in self.workers for _ in range(each)]

    async def _run(self, lease: RunLease, call: Call) -> list[Any]:
        if inputs := list(call.inputs.values()):
            await self._while_held(wait_at_most(lease, inputs, self._prepare("run"), None))
        return await lease.run(call, self._data, self.name, self._request.stall_timeout)

    def _prepare(self, kind: Literal["gang", "run"]) -> messages.Prepare:
        request = self._request
        if kind == "run":
            return messages.Prepare(kind, len(self.workers), name=request.name)
        count = request.size or len(request.workers or ()) or 1
        return messages.Prepare(
            kind,
            count,
            (),
            request.uses,
            request.account,
            name=self.name,
            priority=request.priority,
        )

    async def _while_held(self, work: Coroutine[Any, Any, T]) -> T:
        return await (work if self._lease is None else self._lease.while_held(work))

    # Giving back

    def _exit(self) -> _GangLease | None:
        self._blocks.pop().leave()
        return None if self._lease is None or self._blocks else self._leave()

    def _abandon(self) -> None:
        if self._lease is not None:
            self._lease.abandon()
            scope.leave_block([self._lease.id])
            self._leave()

    def _leave(self) -> _GangLease | None:
        """Mark it as released, and return the lease if that is news."""
        id, lease = self._id, self._lease
        if lease is None:
            why = "has not been acquired" if id is None else "is a copy: only its owner releases it"
            raise ValueError(f"{self!r} {why}")
        if id is None:
            return None
        self._id, self._data = None, {}
        GANGS.pop(id, None)
        return lease

    async def _release(self) -> None:
        """Give the workers back on the client's loop, and raise nothing."""
        if self._lease is not None and (lease := self._leave()) is not None:
            await lease.release()


class _LaterGang(Later[Gang], Gang):
    """For type checkers."""


class _GangLease(ClientLease):
    homes: Sequence[str] = ()
    preempted = False

    @handles(Preempting)
    def _on_preempting(self, message: Preempting) -> None:
        self.preempted = message.preempted

    @handles(messages.Homes)
    def _on_homes(self, message: messages.Homes) -> None:
        self.homes = message.homes


class _Use:
    """One block of a gang, for ``with`` or ``async with``."""

    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._ids: list[str] = []

    def __enter__(self) -> Gang:
        id = self._gang._held_id()
        if self._gang._lease is None:
            check_copy(self._gang._find_client(), id)
        return self.enter(id)

    def enter(self, id: str) -> Gang:
        SUBMISSIONS.__enter__()
        give_lightgbm_turns()
        scope.step_aside()
        client = self._gang._find_client()
        parent = scope.block_for(client).parent_within(id)
        self._ids.append(parent)
        scope.enter_block(parent, gang=id, client=client)
        return self._gang

    def leave(self) -> None:
        if self._ids:
            scope.leave_block([self._ids.pop()])
            SUBMISSIONS.__exit__()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and self._gang._request.isolation.kind == "process":
            interrupt_turns(scope.current_block.get())
        self.leave()
        if self._gang._lease is not None:
            self._gang._lease.raise_if_unheard(error, in_block=True)

    async def __aenter__(self) -> Gang:
        id = self._gang._held_id()
        if self._gang._lease is None:
            await check_copy_async(self._gang._find_client(), id)
        return self.enter(id)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)
