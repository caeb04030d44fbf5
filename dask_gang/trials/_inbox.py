"""The runner's end of one trial's reports. Everything here runs on the client's loop."""

from __future__ import annotations

import os
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

from dask_gang._bulk.client import Transfers
from dask_gang._channel.client import Channel
from dask_gang._channel.messages import Ended, Receiver, handles
from dask_gang._reports import messages, transfer
from dask_gang._runtime import payload


class StepInbox(Receiver):
    """Keeps what comes during a call of the actor. ``read()`` gives the trial's checkpoint."""

    def __init__(self, channel: Channel, read: Callable[[], Awaitable[bytes | None]]) -> None:
        self.id = f"trial-{os.urandom(6).hex()}"
        self._channel = channel
        self._read = read
        self._rows: list[messages.Sent] = []
        self._checkpoint: messages.Sent | None = None
        #: A large checkpoint can be fetched for as long as this is kept.
        self._offer: object = None
        channel.listeners[self.id] = self.receive

    def close(self) -> None:
        self._channel.listeners.pop(self.id, None)

    async def take_results(self, transfers: Transfers) -> list[dict[str, Any]]:
        rows, self._rows, self._offer = self._rows, [], None
        pickles = [await transfer.receive(transfers, row) for row in rows]
        try:
            return list(map(pickle.loads, pickles))
        except Exception as cause:
            raise payload.caused_by(cause, "the result cannot be unpickled here:") from cause

    async def take_checkpoint(self, transfers: Transfers) -> bytes | memoryview | None:
        sent, self._checkpoint = self._checkpoint, None
        return None if sent is None else await transfer.receive(transfers, sent)

    @handles(messages.Reports)
    def _on_reports(self, message: messages.Reports) -> None:
        self._rows += message.rows

    @handles(messages.GiveCheckpoint)
    def _on_commit(self, message: messages.GiveCheckpoint) -> bytes:
        self._checkpoint = messages.Piece(*message.piece).sent
        return b""

    @handles(messages.GetCheckpoint)
    async def _on_get(self, message: messages.GetCheckpoint) -> messages.Offer:
        offered = self._offer = transfer.offer(await self._read())
        return 1, {0: (transfer.packed(offered), None)}

    @handles(Ended)
    def _on_channel_closed(self, message: Ended) -> None:
        """The trial's gang is lost too, and the runner hears of that."""
