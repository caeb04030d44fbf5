"""The runner's end of one trial's reports. Everything here runs on the client's loop."""

from __future__ import annotations

import os
import pickle
from typing import Any

from dask_gang._channel.client import Channel
from dask_gang._channel.messages import Ended, Receiver, handles
from dask_gang._errors import CheckpointError
from dask_gang._reports import messages, transfer
from dask_gang._storage.checkpoints import Checkpoint
from dask_gang._values import payload
from dask_gang._values.client import Transfers
from dask_gang._values.pieces import packed
from dask_gang.trials._sending import Enclosed
from dask_gang.trials._storage.checkpoints import TrialFiles, in_file, resuming
from dask_gang.trials._trial import TrialState


class StepInbox(Receiver):
    """Collects the reports of an actor's call, and sends the worker the trial's checkpoint."""

    def __init__(self, channel: Channel, trial: TrialState, files: TrialFiles) -> None:
        self.id = f"trial-{os.urandom(6).hex()}"
        self._channel = channel
        #: Why the trial's checkpoint could not be read.
        self.trouble: CheckpointError | None = None
        self._trial = trial
        self._files = files
        self._rows: list[messages.Sent] = []
        self._piece: messages.Piece | None = None
        #: The worker can fetch a large checkpoint only while this reference is held.
        self._offer: object = None
        channel.listeners[self.id] = self.receive

    def close(self) -> None:
        self._channel.listeners.pop(self.id, None)

    def add(self, enclosed: Enclosed) -> None:
        rows, piece = enclosed
        self._rows += rows
        if piece is not None:
            self._piece = messages.Piece(*piece)

    async def take_results(self, transfers: Transfers) -> list[dict[str, Any]]:
        rows, self._rows, self._offer = self._rows, [], None
        pickles = [await transfer.receive(transfers, row) for row in rows]
        try:
            return list(map(pickle.loads, pickles))
        except Exception as cause:
            raise payload.caused_by(cause, "the result cannot be unpickled here:") from cause

    async def take_checkpoint(self, transfers: Transfers, step: int) -> Checkpoint | None:
        """Return the trial's new checkpoint, if any. Store it unless the worker has done so."""
        piece, self._piece = self._piece, None
        if piece is None:
            return None
        if piece.stored is not None:
            return in_file(step, piece.stored[0], piece.stored[2])
        return await self._files.write(self._trial.id, step, transfer.take(transfers, piece.sent))

    @handles(messages.Reports)
    def _on_reports(self, message: messages.Reports) -> None:
        self._rows += message.rows

    @handles(messages.GiveCheckpoint)
    def _on_commit(self, message: messages.GiveCheckpoint) -> bytes:
        self._piece = messages.Piece(*message.piece)
        return b""

    @handles(messages.GetCheckpoint)
    async def _on_get(self, message: messages.GetCheckpoint) -> messages.Offer | None:
        if (saved := self._trial.checkpoint) is None:
            return 1, {}
        if self._files.store.is_shared:
            return 1, {0: (None, saved.blob[:3])}
        try:
            with resuming(self._trial.id):
                offered = self._offer = transfer.offer(await self._files.read(saved))
        except CheckpointError as error:
            self.trouble = error
            return None
        return 1, {0: (packed(offered), None)}

    @handles(Ended)
    def _on_channel_closed(self, message: Ended) -> None:
        """Do nothing: the trial's gang is lost with the channel, and its lease reports that."""
