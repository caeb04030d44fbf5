"""Measures pieces of a gang's data for the scheduler, on threads that are not those of tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from dask_gang._channel.messages import handles
from dask_gang._channel.worker import WorkerService
from dask_gang._dask.worker import fetch
from dask_gang._data.fingerprints import fingerprint, is_table
from dask_gang._data.measures import measure
from dask_gang._data.messages import FingerprintPieces, Holders, MeasurePiece


class MeasuringService(WorkerService):
    @handles(MeasurePiece)
    async def _measure(self, message: MeasurePiece) -> Any:
        return await self._apply(lambda each: measure(each[0], message.with_index), message.holders)

    @handles(FingerprintPieces)
    async def _fingerprint(self, message: FingerprintPieces) -> Any:
        def work(pieces: list[Any]) -> tuple[int | None, bool]:
            are_tables = all(map(is_table, pieces))
            if message.only_tables and not are_tables:
                return 0, False
            return fingerprint(pieces, message.any_order), are_tables

        return await self._apply(work, message.holders)

    async def _apply(self, function: Callable[[list[Any]], Any], holders: Holders) -> Any:
        # A spilled piece is read on the event loop, as Dask does it: `worker.data` is not
        # thread-safe.
        data = self.worker.data
        values = {key: data[key] for key in holders if key in data}
        values |= await fetch(self.worker, {k: w for k, w in holders.items() if k not in values})
        if len(values) < len(holders):
            return None
        return await asyncio.to_thread(function, [values[key] for key in holders])
