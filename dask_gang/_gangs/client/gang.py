"""`Gang`: the handle of a reservation."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from os import PathLike
from types import TracebackType
from typing import Any, TypeVar, cast

from distributed import Client

from dask_gang._channel.client import ask_scheduler, open_channel_of
from dask_gang._data.check import check_data
from dask_gang._data.distribute import start_distribute, start_group_sizes
from dask_gang._data.parts import Parts
from dask_gang._display.report import Report
from dask_gang._errors import GangError
from dask_gang._gangs import messages
from dask_gang._gangs.client import origins
from dask_gang._gangs.client.launch import pack_launch
from dask_gang._gangs.client.lease import GangLease
from dask_gang._gangs.client.run import RunLease, pack_ranks
from dask_gang._gangs.client.use import GangBlock, Held
from dask_gang._hosting.call import Call
from dask_gang._leases.client import GANGS
from dask_gang._leases.own_gangs import OWN_GANGS, OwnGang
from dask_gang._reports.callbacks import Callbacks
from dask_gang._reports.progress import Progress
from dask_gang._runtime import clients, scope
from dask_gang._runtime.clients import Later, LaterList
from dask_gang._runtime.future import Future
from dask_gang._spec import GangSpec
from dask_gang._text import listing, plural, printable

T = TypeVar("T")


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

    def __init__(
        self,
        spec: GangSpec,
        parts: Parts,
        client: Client | None = None,
        callbacks: Callbacks | None = None,
    ) -> None:
        self.workers: list[str] = []
        self.token: int | None = None
        self._spec = spec
        self._parts = parts
        self._client = client
        #: The data for the ranks: ``rank.parts`` under None, and ``rank.datasets`` under their
        #: names.
        self._data: dict[str | None, Parts] = {}
        #: The lease's id. None unless the gang is held, or was lost and has not been released.
        self._id: str | None = None
        #: None in a pickled copy, and before the gang is first acquired.
        self._lease: GangLease | None = None
        self._blocks: list[GangBlock[Gang]] = []
        #: The owner's ``on_report``, and what the latest run has reported. Copies get neither.
        self._callbacks = callbacks
        self._progress: Progress | None = None

    @property
    def name(self) -> str | None:
        return self._spec["name"]

    @property
    def reports(self) -> list[dict[str, Any]]:
        """The metrics that rank 0 of the latest `run` has reported."""
        return [] if self._progress is None else list(self._progress.reports)

    @property
    def checkpoint(self) -> Any:
        """A copy of the last checkpoint of the latest `run`, or None."""
        return None if self._progress is None else self._progress.load()

    @property
    def preempted(self) -> bool:
        """Whether the gang has to give way soon, or has had to. Always False in a pickled copy."""
        return self._lease is not None and self._lease.preempted

    def acquire(self) -> _LaterGang:
        """Wait for the workers, and return the gang. Then work in `use`, and end with `release`."""
        lease = self._new_lease()
        return cast("_LaterGang", lease.call(lambda: self._hold(lease, in_block=False)))

    def release(self) -> Later[None]:
        """Give the workers back. If the gang was lost, raise why, unless an earlier call has."""

        async def release_async() -> None:
            if lease is not None:
                await lease.give_back_async(None)

        try:
            lease = self._leave()
            if clients.is_asynchronous(self._find_client()):
                return cast("Later[None]", release_async())
            if lease is not None:
                lease.give_back_sync(None)
        except KeyboardInterrupt:
            self._abandon()
            raise
        return cast("Later[None]", None)

    def use(self) -> GangBlock[Gang]:
        """A block whose work belongs to the gang. Any thread may enter any number of them."""
        return GangBlock(self, self._held)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> LaterList[T]:
        """Call ``fn(rank, *args, **kwargs)`` on every member at once; return the list of results.

        Dask futures among the arguments arrive as their values. The first exception of any `Rank`
        is raised here, and cancels the others.

        Each run starts without a checkpoint, and leaves its last one in `checkpoint`. A call's
        partitions and futures are all in its worker's memory at once, even if Dask had spilled
        them. If that would pass the worker's limit, the call raises `GangError` and the worker
        lives on.

        With ``isolation="process"``:

        - ``sys.exit(0)`` returns None. A child that ends unasked raises `RankExitError`.
        - The classes and functions of your script or notebook that the call refers to are in the
          child's ``__main__``, so ``torch.save(model)`` and ``pickle`` work. Each call brings new
          copies of its functions, so ``pickle`` refuses an object in ``rank.state`` that holds an
          earlier run's copy, while ``cloudpickle`` takes it.
        - The child connects as a client at its first use of Dask, on any thread, which a cluster
          that listens only on ``inproc://`` does not allow. `spawn` returns Dask futures there,
          modules from ``upload_file`` can be imported, and ``get_worker()`` has only facts such as
          ``address``, ``name`` and ``state.nthreads``.
        - Partitions and the values of futures are copied once, into shared memory, so a change does
          not reach the worker's copy. Data on a GPU cannot be handed over, and is an error.
        - ``PYTHONPATH`` in ``env`` comes after a ``working_dir`` and before the worker's
          ``sys.path``, and a relative entry counts from the child's directory. ``OMP_NUM_THREADS``
          there also replaces the worker's ``MKL_NUM_THREADS``, ``OPENBLAS_NUM_THREADS`` and their
          kin, unless ``env`` has those too. Of a share's limits it replaces only MKL's, which
          PyTorch follows.
        - Ranks log at the levels that the caller's loggers had at the call, except in a library
          with a handler of its own. The caller is shown 2,000 lines of each rank at once and 200 a
          second after that, and a note counts the rest. Control characters are shown as escapes,
          and each state of a progress bar is a line. A trainer's rank is marked with its worker's
          place in `workers`, which need not be the trainer's own number for it.
        - The block does not wait for the processes to end, but closing the client or ending the
          script does, and an exit that fails is printed. Meanwhile the workers show as draining.
          After ``gang.processes.exit-timeout`` a child is killed, and the owner is told.
        """
        # A caller that blocks until the end cannot change the arguments, so they need no copy.
        blocks = self._lease is not None and not clients.is_asynchronous(self._lease.client)
        call = pack_ranks(fn, args, kwargs, snapshot=not blocks)
        lease = self._new_run()
        return cast("LaterList[T]", lease.call(lambda: self._call_ranks(lease, call)))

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

        Notes
        -----
        It works in a gang of either isolation. Where the caller's directory does not exist, ranks
        start in their worker's. If ``env`` sets ``PATH``, "python" is looked up there. After a
        rank's failure the others get SIGTERM, and Ctrl-C reaches them as SIGINT. Both are followed
        by a kill after ``gang.processes.grace``.

        A program that has notice gives way at its next checkpoint, or once all its ranks have
        exited. A preempted job then starts again at no cost in retries, whatever the exit codes
        were.
        """
        call = pack_launch(command, cwd, self._spec)
        lease = self._new_run()

        async def work() -> None:
            await self._call_ranks(lease, call, program=True)

        return cast("Later[None]", lease.call(work))

    async def _call_ranks(self, lease: RunLease, call: Call, program: bool = False) -> list[Any]:
        try:
            return await lease.call_ranks(call, {} if program else self._data, self.name, program)
        finally:
            lease.progress.close()
            await lease.progress.catch_up()

    def stacks(self) -> LaterList[str]:
        """Where each rank of a run, program or trainer is now, as text, in rank order.

        Call it from another thread or cell. A process answers even while native code holds its GIL.
        A thread that does so silences its whole worker, which is then what the answer says.
        """
        client, question = self._find_client(), messages.GetStacks(self._held().id)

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

        Notes
        -----
        Only counts, hashes and categories reach the client. Local data travels in the graph, so
        that Dask can compute it again. A task whose inputs all stem from one member's partitions
        runs on that member, which is what makes a trainer use every one. Scattered groups come
        sorted by id. With ``drop_remainder``, all groups must have one size.

        **Types.**

        - A Dask or pandas frame or series, or a Dask index, becomes a Dask frame or series without
          divisions, and ranks get pandas.
        - A Dask or NumPy array, a list, or a pandas index or extension array becomes a Dask array.
          Ranks get NumPy, or the Dask array's own blocks.
        - A SciPy sparse matrix or array becomes a Dask array of ``csr_matrix``, and ranks get its
          own class in CSR.
        - A torch tensor becomes a Dask array of NumPy blocks. Ranks get tensors on the CPU, with
          ``float32`` for ``bfloat16``.

        **Categories.** Unordered ones come in the order in which the partitions have them, as after
        ``compute()``. Ordered ones are those of a partition that has them all, or else sorted, and
        another order in some partition is a ``ValueError``. In a dataset with a ``name``, those
        that the column already has in the ranks' other data come first and keep their codes, unless
        you have declared yours. If a member lacks a common category, LightGBM's classifier and
        regressor first deal a copy of the rows to all members.

        **These are paired:**

        - Lazy dataframes and series from one frame, whatever steps made it.
        - Arrays such as ``frame[columns].values`` or ``.to_dask_array()``, while you still hold
          ``frame``, unless the array does not show its frame, as after ``from_map``. Any further
          step on the array but a P2P rechunk is fine, as are ``astype``, ``fillna`` and arithmetic
          with numbers before it. Persisting the frame is then faster, since Dask otherwise repeats
          a sort for each array to count its blocks.
        - Anything from one persisted frame, or after steps that keep the order, such as filtering.
        - Arrays that are split by one mask or index.
        - Local data, which includes what you ``compute()``, and collections from different sources,
          as they come.

        **These are refused,** unless their indexes prove the same order:

        - Other arrays, or collections that were persisted one by one, after a sort, shuffle, merge,
          sample, ``drop_duplicates`` or a function of yours that Dask runs for each. Your functions
          are not looked into, since any of them might reorder rows.
        - Collections from one source of which only one has such a step of Dask's, or that have the
          same labels in different orders.

        An index proves nothing if it merely counts rows, is sorted with ties, or was reset after
        the collections parted. A named index such as ``set_index("id")`` may count, unless a
        function of yours has run since. A function or an array of positions that reorders only one
        collection is as wrong as it would be in pandas.

        Frames that come back with the same index are aligned for Dask, so ``X.assign(y=y)`` moves
        nothing. A frame whose unnamed index merely counts its rows takes the index of the others. A
        partition that is lost and computed again must have the same rows in the same order as at
        this call, and every value is compared.
        """
        client = self._find_client()
        with self.use():
            finish = start_distribute(
                client,
                self._ranks(),
                self._data,
                collections,
                shuffle=shuffle,
                seed=seed,
                groups=groups,
                drop_remainder=drop_remainder,
                name=name,
            )

        async def work() -> Any:
            with self.use():
                spread, parts = await self._while_held(finish())
            if name is not None or not self._parts.keys:
                self._data[name] = parts
            return spread

        return clients.call(client, work)

    def group_sizes(self, ids: Any) -> Any:
        """The number of rows of each group, as ``DaskLGBMRanker.fit`` takes them for ``group``.

        ``ids`` is a result of ``distribute(..., groups=...)``. The array has the same partitions.
        """
        client = self._find_client()
        with self.use():
            finish = start_group_sizes(client, self.workers, ids)

        async def work() -> Any:
            with self.use():
                return await self._while_held(finish())

        return clients.call(client, work)

    def __enter__(self) -> Gang:
        lease = self._new_lease() if self._id is None else None
        try:
            if lease is not None:
                lease.call_sync(lambda: self._hold(lease, in_block=True))
            (block := self.use()).__enter__()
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
            await (block := self.use()).__aenter__()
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
        return _rebuild, (self._spec, self._parts, self._id, self.workers, self.token, self._data)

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

    def _new_lease(self) -> GangLease:
        if self._lease is not None and self._lease.abandoned:
            self._leave()
        if self._id is not None or (self._lease is not None and self._lease.pending):
            raise GangError(f"{self!r} is acquired already. For more blocks, there is gang.use().")
        while self._blocks:  # Ctrl-C has cut their exit short. They would keep the new lease held.
            self._blocks.pop().leave()
        self._lease = GangLease(clients.find_client(self._client), self._spec)
        return self._lease

    async def _hold(self, lease: GangLease, *, in_block: bool) -> Gang:
        if lease is not self._lease:
            raise GangError(f"{self!r} is being acquired already")
        self._data = {None: await lease.take(self._parts)}
        self.workers, self.token, self._id = list(lease.names), lease.token, lease.id
        if self._parts.keys:
            try:
                with self.use():
                    await lease.while_held(check_data(lease.client, self._parts))
            except BaseException as error:
                self._leave()
                await lease.release(aborted=True, cause=error)
                raise
        if lease.held:
            OWN_GANGS[lease.id] = OwnGang(lease, self.name, in_block, self._spec["exclusive"])
            origins.remember(lease.client, [f.key for f in self._parts.futures], [lease.id])
        return self

    # Using

    def _held(self) -> Held:
        if self._id is None or (self._lease is not None and self._lease.abandoned):
            raise GangError(
                f"{self!r} holds no workers: use it inside 'with reserve(...)', or after acquire()"
            )
        if self._lease is not None:
            self._lease.raise_if_lost()
        return Held(self._id, self._find_client(), self._lease)

    def _new_run(self, progress: Progress | None = None) -> RunLease:
        held = self._held()
        scope.step_aside()
        self._progress = progress or Progress(self._callbacks)
        return RunLease(held.client, held.id, self._progress)

    def _ranks(self) -> list[str]:
        """The address of each rank's worker."""
        return [address for address in self.workers for _ in range(self._spec["ranks_per_worker"])]

    async def _while_held(self, work: Coroutine[Any, Any, T]) -> T:
        return await (work if self._lease is None else self._lease.while_held(work))

    # Giving back

    def _exit(self) -> GangLease | None:
        if self._blocks:
            self._blocks.pop().leave()
        return None if self._lease is None or self._blocks else self._leave()

    def _abandon(self) -> None:
        if self._lease is not None:
            self._lease.abandon()
            scope.leave_block([self._lease.id])
            self._leave()

    def _leave(self) -> GangLease | None:
        """Mark the gang as released. Return its lease, or None if it was not held."""
        id, lease = self._id, self._lease
        if lease is None:
            why = "has not been acquired" if id is None else "is a copy: only its owner releases it"
            raise ValueError(f"{self!r} {why}")
        if id is None:
            return None
        self._id, self._data = None, {}
        GANGS.pop(id, None)
        return lease


class _LaterGang(Later[Gang], Gang):
    """For type checkers: a `Gang` or, with an asynchronous client, an awaitable of one."""


def copy_for(lease: GangLease) -> Gang:
    """Make a `Gang` to send to a worker, for an owner that has only the lease, as trials do."""
    return _rebuild(lease.spec, Parts(), lease.id, list(lease.names), lease.token, {None: Parts()})


def start_run(
    gang: Gang, fn: Callable[..., T], args: Sequence[Any], kwargs: Any, progress: Progress
) -> Future[list[T]]:
    """`Gang.run` without waiting, and with reports that go to ``progress``."""
    call, lease = pack_ranks(fn, args, kwargs), gang._new_run(progress)
    return clients.start(lease.client, lambda: gang._call_ranks(lease, call))


def _rebuild(
    spec: GangSpec,
    parts: Parts,
    id: str | None,
    workers: list[str],
    token: int | None,
    data: dict[str | None, Parts],
) -> Gang:
    gang = Gang(spec, parts)
    vars(gang).update(_id=id, workers=workers, token=token, _data=data)
    return gang
