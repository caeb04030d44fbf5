"""Receives the reports and checkpoints of one attempt, on the owner's event loop."""

from __future__ import annotations

import asyncio
import pickle
import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from dask_gang._channel.messages import Receiver, handles
from dask_gang._errors import CheckpointError, GangError
from dask_gang._reports import messages, transfer
from dask_gang._reports.progress import Progress
from dask_gang._storage.folder import check_no_clash
from dask_gang._storage.runs import Saved
from dask_gang._storage.store import Blob
from dask_gang._values import payload
from dask_gang._values.client import Transfers
from dask_gang._values.pieces import Bulk, packed


class Inbox(Receiver):
    """Puts what the ranks send into a `Progress` that has just begun an attempt.

    ``fail(error)`` is called for an error that no rank is waiting to raise.
    """

    def __init__(
        self,
        progress: Progress,
        transfers: Transfers | None,
        fail: Callable[[GangError], object],
        load_row: Callable[[bytes], Any] = pickle.loads,
    ) -> None:
        self._load_row = load_row
        self._progress = progress
        self._transfers = transfers
        self._fail = fail
        self._attempt = progress.attempt
        self._base = len(progress.reports)
        self._start = progress.start
        #: The large pieces that ranks may be fetching. Those of one step are offered only once.
        self._offers: dict[Saved, dict[int, bytes | Bulk]] = {}
        self._fetching: dict[int, Saved] = {}
        #: The last change to the store. Each change waits for the one before.
        self._last: asyncio.Task[bytes] | None = None
        self._has_dropped = False

    async def settle(self) -> None:
        """Wait for the commits that have been asked for."""
        if self._last is not None and not self._last.done():
            await asyncio.wait([self._last])

    def close(self) -> None:
        self._offers, self._fetching, self._start = {}, {}, None

    @handles(messages.Reports)
    def _on_reports(self, message: messages.Reports) -> None:
        rows = cast("Sequence[bytes]", message.rows)  # A rank's reports are never tickets.
        try:
            reports: list[dict[str, Any]] = [self._load_row(row) for row in rows]
        except Exception as cause:
            self._fail(payload.caused_by(cause, "a report cannot be unpickled here:"))
        else:
            self._progress.add(reports)

    @handles(messages.Acknowledge)
    def _on_acknowledge(self, message: messages.Acknowledge) -> bytes:
        return b""

    @handles(messages.GetCheckpoint)
    def _on_get(self, message: messages.GetCheckpoint) -> messages.Offer:
        if (saved := self._progress.latest if message.latest else self._start) is None:
            return 0, {}
        ranks = _pieces_for(saved, message)
        if self._progress.store.is_shared:
            return saved.size, {rank: (None, saved.pieces[rank][:3]) for rank in ranks}
        self._fetching[message.rank] = saved
        self._offers = {one: self._offers.get(one, {}) for one in self._fetching.values()}
        offers = self._offers[saved]
        for rank in set(ranks) - offers.keys():
            offers[rank] = transfer.offer(saved.pieces[rank].data)
        return saved.size, {rank: (packed(offers[rank]), None) for rank in ranks}

    @handles(messages.CommitStep)
    def _on_commit(self, message: messages.CommitStep) -> Awaitable[bytes]:
        pieces = {rank: messages.Piece(*piece) for rank, piece in sorted(message.pieces.items())}
        # Take the bytes now, since the attempt may have ended by the time that the commit runs.
        sent = {rank: transfer.take(self._transfers, piece.sent) for rank, piece in pieces.items()}
        listings = [
            (rank, piece.files) for rank, piece in pieces.items() if piece.files is not None
        ]

        async def commit() -> None:
            check_no_clash(listings)
            blobs = {
                rank: await self._blob(piece, sent.pop(rank), compared=len(pieces) > 1)
                for rank, piece in pieces.items()
            }
            covered, is_folder = self._base + message.reports, len(listings) == len(pieces)
            step = Saved(covered, message.size, blobs, is_folder, message.presumed)
            await self._progress.off_loop(self._progress.commit, self._attempt, step)

        return asyncio.shield(self._in_turn(commit, message.is_awaited))

    @handles(messages.Retract)
    def _on_retract(self, message: messages.Retract) -> None:
        retract = self._progress.retract
        self._in_turn(lambda: self._progress.off_loop(retract, self._attempt), is_awaited=False)

    @handles(messages.DropPieces)
    def _on_drop(self, message: messages.DropPieces) -> None:
        pieces = [messages.Piece(*piece) for piece in message.pieces]
        for piece in pieces:
            transfer.take(self._transfers, piece.sent)
        if files := [piece.stored[0] for piece in pieces if piece.stored is not None]:
            delete = self._progress.store.delete
            self._in_turn(lambda: self._progress.off_loop(delete, files), is_awaited=False)
        if not self._has_dropped:
            self._has_dropped = True
            self._progress.warn(
                "A checkpoint is dropped, because only some of the ranks that give one have done "
                "so at its step. A new attempt would go on from the last whole one."
            )

    async def _blob(self, piece: messages.Piece, views: list[memoryview], compared: bool) -> Blob:
        if piece.stored is not None:
            return Blob(*piece.stored)
        data = await transfer.join(views)
        checksum = await asyncio.to_thread(zlib.crc32, data) if compared else 0
        return Blob("", len(data), checksum, data)

    def _in_turn(
        self, change: Callable[[], Awaitable[None]], is_awaited: bool
    ) -> asyncio.Task[bytes]:
        async def in_turn(before: asyncio.Task[bytes] | None) -> bytes:
            if before is not None and not before.done():
                await asyncio.wait([before])
            del before  # Otherwise each task would keep all the earlier ones alive.
            try:
                await change()
            except Exception as cause:
                error = cause if isinstance(cause, GangError) else _failed_commit(cause)
                if isinstance(error, CheckpointError) and not is_awaited:
                    self._fail(error)
                return payload.dump_error(error)
            return b""

        self._last = asyncio.create_task(in_turn(self._last))
        return self._last


def _failed_commit(cause: Exception) -> CheckpointError:
    error = CheckpointError(f"the checkpoint cannot be kept: {payload.describe_error(cause)}")
    error.__cause__ = cause
    return error


def _pieces_for(saved: Saved, asker: messages.GetCheckpoint) -> list[int]:
    """The ranks whose pieces make the checkpoint of the rank that asks."""
    ranks = sorted(saved.pieces)
    if asker.every or saved.is_folder or len(ranks) == 1:
        return ranks
    if asker.size == saved.size:
        return [rank for rank in ranks if rank == asker.rank]
    if len(ranks) == saved.size and len({blob[1:3] for blob in saved.pieces.values()}) == 1:
        return ranks[:1]  # All have given the same.
    raise CheckpointError(
        f"each of {len(ranks)} ranks has given a checkpoint of its own, and this gang has "
        f"{asker.size}. Build this rank's state from rank.checkpoints, which has them all."
    )
