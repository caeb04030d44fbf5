"""The receiving end of one attempt. Its handlers run on the client's loop."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from dask_gang._bulk.client import Transfers
from dask_gang._bulk.packing import Packed
from dask_gang._channel.messages import Receiver, handles
from dask_gang._errors import GangError
from dask_gang._reports import messages, transfer
from dask_gang._reports.progress import Progress
from dask_gang._runtime import payload

#: For how many seconds another rank's checkpoint waits for the report of rank 0 that goes with it.
_LAG = 0.5


class Inbox(Receiver):
    """Puts what the ranks send into a `Progress` that has just begun an attempt.

    ``fail`` is called if a report cannot be taken, since its rank waits for no answer.
    """

    def __init__(
        self, progress: Progress, transfers: Transfers, fail: Callable[[GangError], object]
    ) -> None:
        self._progress = progress
        self._transfers = transfers
        self._fail = fail
        self._attempt = progress.attempt
        self._base = len(progress.reports)
        #: Every rank starts from this one, even if a quicker rank has replaced it by then.
        self._start = transfer.offer(progress.data)
        #: The later ones that ranks may be fetching.
        self._offers: dict[int, object] = {}
        self._arrived = asyncio.Event()
        #: Whether rank 0 seems to report as often as the ranks that give checkpoints.
        self._in_step = True

    @handles(messages.Reports)
    def _on_reports(self, message: messages.Reports) -> None:
        rows = cast("Sequence[bytes]", message.rows)  # A rank's are never large.
        try:
            reports: list[dict[str, Any]] = [pickle.loads(row) for row in rows]
        except Exception as cause:
            self._fail(payload.caused_by(cause, "a report cannot be unpickled here:"))
        else:
            self._progress.add(reports)
            self._arrived.set()

    @handles(messages.Acknowledge)
    def _on_acknowledge(self, message: messages.Acknowledge) -> bytes | Awaitable[bytes]:
        return b""

    @handles(messages.GetCheckpoint)
    def _on_get(self, message: messages.GetCheckpoint) -> Packed:
        offered = self._start
        if message.latest:
            offered = self._offers[message.rank] = transfer.offer(self._progress.data)
        return offered if isinstance(offered, bytes) else offered.reference

    @handles(messages.CommitCheckpoint)
    async def _on_commit(self, message: messages.CommitCheckpoint) -> bytes:
        self._offers.pop(message.rank, None)
        data = await transfer.receive(self._transfers, message.checkpoint)
        covered = self._base + message.count
        if self._in_step and len(self._progress.reports) < covered:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._reach(covered), _LAG)
            self._in_step = len(self._progress.reports) >= covered
        try:
            await self._progress.off_loop(self._progress.commit, self._attempt, data, covered)
        except GangError as error:
            return payload.dump_error(error)
        return b""

    async def _reach(self, count: int) -> None:
        while len(self._progress.reports) < count:
            self._arrived.clear()
            await self._arrived.wait()
