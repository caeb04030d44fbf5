"""Checks a gang's ``data``: that its collections are paired, and that a retry has the same rows.

The workers do the measuring, so the scheduler sees only counts and hashes. A *piece* is the value
of one key, such as one collection's share of a partition. The service also tells readers of
`Batches` where pieces are, and tells `status` which pieces they wait for.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_gang._channel.messages import Question, handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._data import lineage, pairing
from dask_gang._data.measures import GIVE_A_SEED, Labels, Measure
from dask_gang._data.messages import (
    AwaitsPieces,
    CheckData,
    FingerprintPieces,
    Holders,
    LocatePieces,
    MeasurePiece,
    TraceRows,
)
from dask_gang._errors import GangError, RowsError, WorkerLostError
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._text import listing, printable

#: For how many seconds pieces that are said to exist may be unreadable.
_PATIENCE = 60


class DataService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._leases.observers.append(self)
        #: The waits of readers of `Batches` under each held lease, by their ids.
        self._waits: dict[Lease, dict[str, AwaitsPieces]] = {}

    def new_check(
        self, keys: Sequence[Sequence[Key]], tables: Sequence[int], arguments: Sequence[Key] = ()
    ) -> DataCheck:
        """A check for the ``keys`` and ``tables`` of a `Parts`. Only the caller keeps it.

        ``arguments`` has the futures among the arguments of the ranks, which may hold rows too.
        """
        return DataCheck(self.hub, keys, tables, arguments)

    @handles(CheckData)
    async def _check(self, message: CheckData, peer: Peer) -> None:
        await self.new_check(message.keys, message.tables).run(may_repeat=False)

    @handles(LocatePieces)
    def _locate(self, message: LocatePieces, peer: Peer) -> list[list[str]]:
        tasks = _living(self.hub, message.keys)
        return [[worker.address for worker in task.who_has or ()] for task in tasks]

    @handles(TraceRows)
    def _trace(self, message: TraceRows, peer: Peer) -> list[lineage.Lineage]:
        return lineage.trace(self.scheduler.tasks, message.collections)

    @handles(AwaitsPieces)
    def _note_wait(self, message: AwaitsPieces, peer: Peer) -> None:
        if (lease := self._leases.held(message.gang)) is not None:
            waits = self._waits.setdefault(lease, {})
            waits[message.id] = message
            if not message.keys:
                del waits[message.id]

    def lease_ended(self, lease: Lease) -> None:
        self._waits.pop(lease, None)

    def describe_lease(self, lease: Lease) -> str:
        tasks = self.scheduler.tasks
        for wait in self._waits.get(lease, {}).values():
            if keys := [key for key in wait.keys if key in tasks and not tasks[key].who_has]:
                who, named = printable(wait.who), listing(keys, 3)
                return f"{who} waits for Dask to compute data of its Batches ({named})"
        return ""


class _Answer(NamedTuple):
    value: Any
    #: Dask's number of the run that made each of the pieces.
    runs: list[int | None]


class DataCheck:
    """The check of one gang's data, through all its attempts."""

    def __init__(
        self,
        hub: Hub,
        keys: Sequence[Sequence[Key]],
        tables: Sequence[int],
        arguments: Sequence[Key],
    ) -> None:
        #: While `run` waits for Dask to compute lost pieces, it calls this callback with their keys
        #: every so often, so that an exclusive gang can admit their tasks.
        self.on_missing: Callable[[Sequence[Key]], object] = lambda keys: None
        self._hub = hub
        self._keys = keys
        self._tables = tables
        self._is_paired = not tables
        #: The groups of keys that get one fingerprint each: the pieces of each partition, and then
        #: each argument by itself.
        self._groups = [*keys, *([key] for key in arguments)]
        #: The fingerprint of each group before the first attempt.
        self._first: dict[int, _Answer] = {}
        #: Dask's numbers of the runs that made each group, as last compared.
        self._runs: dict[int, list[int | None]] = {}

    async def run(self, may_repeat: bool) -> None:
        """Raise `RowsError` if the data is not paired, or differs from the first attempt's.

        Call this before the ranks of each attempt start. It may be cancelled and called again.
        Fingerprints are taken only if the ranks ``may_repeat``.
        """
        if not self._is_paired:
            await self._check_pairing()
            self._is_paired = True
        if self._first or may_repeat:
            await self._compare(range(len(self._groups)))

    async def recheck(self) -> None:
        """Compare what Dask has computed again since `run`. Call this before a rank fetches."""
        tasks, known = self._hub.scheduler.tasks, self._runs.items()
        if again := [
            index
            for index, runs in known
            if runs != [tasks[key].run_id for key in self._groups[index] if key in tasks]
        ]:
            await self._compare(again)

    async def _compare(self, indexes: Sequence[int]) -> None:
        count, groups = len(self._keys), self._groups
        partitions = [index for index in indexes if index < count]
        arguments = [i for i in indexes if i >= count and not self._tasks(groups[i])[0].actor]
        # Rows may change places, as they do when Dask repeats a shuffle, if their labels go along.
        any_order = bool(count) and len(self._tables) == len(self._keys[0])
        now: dict[int, _Answer] = {}
        for chosen, question in (
            (partitions, partial(FingerprintPieces, any_order=any_order)),
            (arguments, partial(FingerprintPieces, any_order=False, only_tables=True)),
        ):
            answers = await self._ask([groups[index] for index in chosen], question)
            now.update(zip(chosen, answers, strict=True))
        self._first = self._first or now
        for index, after in now.items():
            if change := _change(self._first[index], after):
                what = f"partition {index} of their data" if index < count else "their argument"
                keys = listing(list(groups[index]))
                raise RowsError(f"the ranks cannot start again, because {what} ({keys}) {change}")
            self._runs[index] = after.runs

    async def _check_pairing(self) -> None:
        columns = [[part[position] for part in self._keys] for position in self._tables]
        pieces = [[key] for column in columns for key in column]
        question = partial(MeasurePiece, with_index=len(columns) > 1)
        if len(columns) == 1:
            # In a single collection only the categories can be at fault, and most collections have
            # none.
            (first,) = await self._ask(pieces[:1], question)
            if Measure(*first.value).categories is None:
                return
        answers = await self._ask(pieces, question)
        measures = [
            Measure(length, categories, labels and Labels(*labels))
            for (length, categories, labels, _), _ in answers
        ]
        lineages, count = lineage.trace(self._hub.scheduler.tasks, columns), len(self._keys)
        pairing.check_partitions(
            [
                pairing.Evidence(f"data[{position}]", lineages[i], measures[i * count :][:count])
                for i, position in enumerate(self._tables)
            ]
        )

    async def _ask(
        self, groups: Sequence[Sequence[Key]], question: Callable[[Holders], Question[Any]]
    ) -> list[_Answer]:
        """Ask about each group of pieces, until there are answers for their present values."""
        answers: dict[int, _Answer] = {}

        async def ask_in_turn(worker: Peer, indexes: list[int]) -> None:
            # One at a time, so that a worker never has to load all that it has spilled.
            for index in indexes:
                tasks = self._tasks(groups[index])
                runs = [task.run_id for task in tasks]
                holders = {t.key: [w.address for w in t.who_has or ()] for t in tasks}
                try:
                    if (value := await worker.ask(question(holders))) is not None:
                        answers[index] = _Answer(value, runs)
                except GangError:
                    if worker.problem is None:
                        raise
                    return

        pause, failing = 0.01, 0.0
        while True:
            missing: list[Key] = []
            shares: dict[Peer, list[int]] = defaultdict(list)
            for index, tasks in enumerate(map(self._tasks, groups)):
                if lost := [task.key for task in tasks if not task.who_has]:
                    missing += lost
                elif index not in answers or answers[index].runs != [t.run_id for t in tasks]:
                    shares[self._nearest_worker(tasks)].append(index)
            if not missing and not shares:
                return [answers[index] for index in range(len(groups))]
            if missing:
                self.on_missing(missing)
            elif failing > _PATIENCE:
                keys = [key for each in shares.values() for index in each for key in groups[index]]
                raise WorkerLostError(f"no worker can read the gang's data ({listing(keys, 3)})")
            known = len(answers)
            asking = [asyncio.ensure_future(ask_in_turn(*share)) for share in shares.items()]
            try:
                await asyncio.gather(*asking)
            finally:
                for each in asking:
                    each.cancel()
            if len(answers) == known:
                await asyncio.sleep(pause := min(2 * pause, 0.5))
                failing = 0 if missing else failing + pause

    def _tasks(self, keys: Sequence[Key]) -> list[TaskState]:
        return _living(self._hub, keys)

    def _nearest_worker(self, tasks: Sequence[TaskState]) -> Peer:
        """Of the workers with the plugin, the one that has the least of these pieces to fetch."""
        workers = self._hub.workers
        held: Counter[str] = Counter()
        for task in tasks:
            held.update({w.address: task.get_nbytes() for w in task.who_has or ()})
        address = max(
            [a for a in held if a in workers] or workers, key=held.__getitem__, default=""
        )
        if not address:
            raise WorkerLostError("no worker is left that could read the gang's data")
        return workers[address]


def _living(hub: Hub, keys: Sequence[Key]) -> list[TaskState]:
    """The tasks of ``keys``. Raises unless each has a value, or is going to."""
    tasks = []
    for key in keys:
        task = hub.scheduler.tasks.get(key)
        if task is None or task.state == "released":
            raise GangError(f"the gang's data {key!r} was lost or cancelled")
        if task.exception_blame is not None:
            why = task.exception_blame.exception_text
            raise GangError(f"the gang's data {key!r} could not be computed: {why}")
        tasks.append(task)
    return tasks


def _change(before: _Answer, after: _Answer) -> str | None:
    (old, _), (new, are_tables) = before.value, after.value
    if before.runs == after.runs:
        # Only tables count as changed. Any other object may merely have filled a cache.
        changed = are_tables and old != new
        return "was changed in place. Let the ranks work on a copy." if changed else None
    if old is None or new is None:
        return (
            "was lost and computed again, and cannot be compared with the first, as it cannot be "
            "pickled. Pass arrays or dataframes, or let the ranks make these objects."
        )
    if old != new:
        return (
            "was lost. Dask has computed it again, and got other rows than the first time. "
            f"{GIVE_A_SEED}"
        )
    return None
