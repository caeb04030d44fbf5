"""Checks that the collections in a gang's ``data`` are still paired, whenever it is acquired."""

from __future__ import annotations

import operator
from collections import defaultdict

from distributed import Client

from dask_gang._channel.client import ask_scheduler
from dask_gang._data import pairing, rows
from dask_gang._data.lineage import HARMLESS, Effect, TraceRows
from dask_gang._data.parts import Parts, fetch

#: The gang is held already, so its check must not queue behind its members' ordinary tasks.
_FIRST = 2**31


class DataCheck:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        #: For each partition, the fingerprint of each piece at the first check.
        self._first: list[tuple[int, ...]] | None = None

    async def run(self, client: Client, may_repeat: bool) -> None:
        """Call it in the gang's block. It runs tasks only if there is a doubt, or may be later."""
        parts, count = self._parts, len(self._parts.keys)
        columns = [parts.futures[i * count : (i + 1) * count] for i in parts.tables]
        if self._first is None:
            question = TraceRows([[future.key for future in column] for column in columns])
            lineages = await ask_scheduler(client, question)
            own = {e for a in lineages for b in lineages for e in pairing.own_effects(a, b)}
            # Loading with a function and persisting one by one is common, and rarely random.
            doubt = any(e not in HARMLESS and not e.startswith(Effect.FUNCTION) for e in own)
        else:
            doubt = False
        if not doubt and not may_repeat and self._first is None:
            return
        measuring = [
            client.map(rows.measure, column, with_index=doubt, pure=False, priority=_FIRST)
            for column in columns
        ]
        measures = await fetch(client, measuring)
        if doubt:
            # Collections of different lengths, such as two splits, are not meant to be paired.
            by_length = defaultdict(list)
            for position, lineage, each in zip(parts.tables, lineages, measures, strict=True):
                lengths, index = [measure.length for measure in each], pairing.index_of(each)
                history = pairing.History(f"data[{position}]", lineage, None, lengths, index)
                by_length[sum(lengths)].append(history)
            for histories in by_length.values():
                _check(histories)
        now = list(zip(*([m.fingerprint for m in each] for each in measures), strict=True))
        self._first = self._first or now
        for before, after in zip(self._first, now, strict=True):
            # Pieces that have all changed were computed again together.
            if before != after and any(map(operator.eq, before, after)):
                raise rows.RowsError(rows.CHANGED)


def _check(histories: list[pairing.History]) -> None:
    pairing.check(histories, functions=(Effect.SHUFFLING,))
    first = histories[0]
    for other in histories[1:]:
        if other.lengths != first.lengths:
            cause = "their partitions have different lengths"
            raise pairing.refusal(first, other, cause, pairing.SELECT_TOGETHER)
