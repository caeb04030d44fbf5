"""Gets the rows of one partition of all collections, on a thread of the rank's own.

The plan counts in the partitions of one collection, the *leader*. The other collections are cut at
the leader's rows. A *piece* is a value that workers hold, such as a persisted partition.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Collection, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from dask.typing import Key
from distributed import Client

from dask_gang._channel.client import ask_scheduler, channel_of
from dask_gang._dask import worker
from dask_gang._data import categories, rows
from dask_gang._data._dask import recipes
from dask_gang._data.batches.survey import Recipe, Survey
from dask_gang._data.fingerprints import fingerprint
from dask_gang._data.measures import GIVE_A_SEED
from dask_gang._data.messages import AwaitsPieces, LocatePieces
from dask_gang._errors import GangError, RowsError, WorkerLostError, add_note
from dask_gang._hosting.messages import Admit
from dask_gang._runtime import clients
from dask_gang._runtime.scope import current_block, current_scope
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")

#: After so many seconds, a wait for pieces that no worker has is logged.
_QUIET = 5
#: For how many seconds pieces that are said to exist may be unreadable.
_PATIENCE = 60


def leader(survey: Survey) -> int:
    """The position of the collection whose partitions the plan uses: the costliest one to read."""
    return max(range(len(survey)), key=lambda index: (not survey[index].local, survey[index].width))


def empty_partitions(survey: Survey) -> list[int]:
    """The indexes at which some collection had an empty partition. No plan reads those."""
    return sorted({i for column in survey for i, length in enumerate(column.lengths) if not length})


class Partitions:
    """Computes or fetches partitions, and checks them against the survey.

    Any number of threads may call `read` and `check_empty`, in a copy of the rank's context.
    """

    def __init__(self, recipe: Recipe, survey: Survey, lanes: int) -> None:
        self._recipe, self._survey = recipe, survey
        self._starts = [[0, *itertools.accumulate(column.lengths)] for column in survey]
        self._bounds = self._starts[leader(survey)]
        self._closed = threading.Event()
        #: A cache of the latest values that serve several partitions: inputs from workers, such as
        #: a mean, and the partitions of a collection that is cut at other rows than the leader.
        self._recent: dict[Key, Any] = {}
        self._room = (lanes + 1) * len(survey)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._closed.set()
        self._recent = {}

    def read(self, partition: int) -> list[Any]:
        low, high = self._bounds[partition : partition + 2]
        spans = [list(rows.overlaps(starts, low, high)) for starts in self._starts]
        values = self._get(
            {
                (position, index): stop - start < self._survey[position].lengths[index]
                for position, own in enumerate(spans)
                for index, start, stop in own
            }
        )
        tables = []
        for position, (column, own) in enumerate(zip(self._survey, spans, strict=True)):
            pieces = (_stretch(values[position, index], *span) for index, *span in own)
            pieces = (rows.with_types(piece, column.types) for piece in pieces)
            wanted = column.categories if column.recodes else {}
            tables.append(rows.join(*(categories.recode(piece, wanted) for piece in pieces)))
        return [
            table if column.donor is None else rows.with_index_of(table, tables[column.donor])
            for table, column in zip(tables, self._survey, strict=True)
        ]

    def check_empty(self, index: int) -> None:
        """Raise `RowsError` if a partition with this index was counted as empty and has rows."""
        empty = (
            i for i, column in enumerate(self._survey) if 0 in column.lengths[index : index + 1]
        )
        self._get({(position, index): False for position in empty})

    def _get(self, wanted: dict[tuple[int, int], bool]) -> dict[tuple[int, int], Any]:
        """The checked value of each wanted partition.

        ``wanted`` maps a collection's position and a partition's index to whether that partition is
        to be cached. All are computed together, so that the tasks they share run once.
        """
        keys = {each: self._recipe.columns[each[0]][each[1]] for each in wanted}
        known = self._recall(keys.values())
        missing = {each: key for each, key in keys.items() if key not in known}
        tasks, inputs = recipes.cull(self._recipe.graph, missing.values())
        given = self._recall(inputs)
        given |= (fetched := fetch(inputs - given.keys(), self._closed))
        try:
            new = recipes.compute(tasks, given, list(missing.values())) if missing else []
        except Exception as error:
            add_note(error, f"It was raised for {listing([*map(self._title, missing)])}.")
            raise
        for each, value in zip(missing, new, strict=True):
            self._check(each, value)
        known.update(zip(missing.values(), new, strict=True))
        self._remember({key: known[key] for each, key in missing.items() if wanted[each]})
        self._remember({key: fetched[key] for key in fetched.keys() & self._recipe.reused})
        return {each: known[key] for each, key in keys.items()}

    def _title(self, which: tuple[int, int]) -> str:
        return f"partition {which[1]} of argument {which[0] + 1} of Batches"

    def _check(self, which: tuple[int, int], value: Any) -> None:
        column, index = self._survey[which[0]], which[1]
        length, first = column.lengths[index], column.fingerprints[index]
        if (now := rows.count(value)) != length:
            change = f"{now} rows instead of {length}"
        elif first is not None and fingerprint([value]) != first:
            change = "other values, or another order"
        else:
            return
        raise RowsError(
            f"{self._title(which)} has computed to other rows than before: {change}. "
            f"Its files must not change while it is in use. {GIVE_A_SEED}"
        )

    def _recall(self, keys: Collection[Key]) -> dict[Key, Any]:
        found = {key: value for key, value in self._recent.items() if key in keys}
        self._remember(found)
        return found

    def _remember(self, values: dict[Key, Any]) -> None:
        with self._lock:
            older = [(key, value) for key, value in self._recent.items() if key not in values]
            self._recent = dict([*older, *values.items()][-self._room :])


def _stretch(partition: Any, start: int, stop: int) -> Any:
    is_whole = stop - start == rows.count(partition)
    return partition if is_whole else rows.view(partition, slice(start, stop))


def fetch(keys: Collection[Key], closed: threading.Event | None = None) -> dict[Key, Any]:
    """Read values straight from the workers that hold them. Dask computes lost ones again."""
    if not keys:
        return {}
    client, scope = clients.find_client(None), current_scope()
    reader = SimpleNamespace(rpc=client.rpc, address=scope and scope.worker.address)
    gang, who = current_block.get().gang, "its owner" if scope is None else scope.label
    return clients.call_sync(client, partial(_fetch, client, reader, [*keys], gang, who, closed))


async def _fetch(
    client: Client, reader: Any, keys: Sequence[Key], gang: str | None, who: str, closed: Any
) -> dict[Key, Any]:
    values: dict[Key, Any] = {}
    pause, hopeful, is_logged = 0.01, (began := time.monotonic()), False
    wait_id, channel = uuid.uuid4().hex, None
    try:
        while True:
            holders = await ask_scheduler(client, LocatePieces(keys))
            values |= await worker.fetch(reader, dict(zip(keys, holders, strict=True)))
            if not (keys := [key for key in keys if key not in values]):
                return values
            if closed is not None and closed.is_set():
                raise GangError("these batches are no longer wanted")
            if not all(holders):
                hopeful = time.monotonic()
                if not is_logged and (is_logged := hopeful - began >= _QUIET):
                    logger.warning("Batches waits for Dask to compute %s", listing(keys, 3))
                if gang is not None:
                    channel = await channel_of(client)
                    # An exclusive gang would otherwise keep these tasks off its workers.
                    channel.send(Admit(gang, keys))
                    channel.send(AwaitsPieces(wait_id, gang, who, keys))
            elif time.monotonic() - hopeful > _PATIENCE:
                named = listing(keys, 3)
                raise WorkerLostError(f"no worker hands over the data of Batches ({named})")
            await asyncio.sleep(pause := min(2 * pause, 0.5))
    finally:
        if gang is not None and channel is not None:
            channel.send(AwaitsPieces(wait_id, gang, who, ()))
