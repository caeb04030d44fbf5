"""The worker's end of one trial's reports, and the storage errors that occur there."""

from __future__ import annotations

import os
import pickle
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dask_gang._channel.messages import Question
from dask_gang._errors import CheckpointError
from dask_gang._reports.messages import GiveCheckpoint, Sent
from dask_gang._reports.transfer import Courier
from dask_gang._reports.worker import Destination, StepSender
from dask_gang._storage.folder import Folder
from dask_gang._storage.store import CheckpointStore
from dask_gang.trials._storage.checkpoints import check_reaches, new_file, resuming


class Start(NamedTuple):
    """What an actor needs to begin or resume a trial."""

    id: int
    config: dict[str, Any]
    #: The step of the trial's checkpoint, or zero if it has none.
    steps: int
    #: The runner's listener for this trial's reports, and the lease of its gang.
    listener: str
    lease: str
    #: The pickled `CheckpointStore` if the worker uses it directly, or None if checkpoints go
    #: through the client.
    store: bytes | None


#: The reports and the fields of the `Piece` that come with the answer to a call.
Enclosed = tuple[list[Sent], tuple[Any, ...] | None]


class StorageTrouble(Exception):
    """Carries an error of the experiment's store to the runner. No trial is at fault for it."""


def open_store(pickled: bytes) -> CheckpointStore:
    try:
        store: CheckpointStore = pickle.loads(pickled)
        check_reaches(store, "a trial's worker")
    except (CheckpointError, ValueError) as error:  # The worker may lack a file system's package.
        raise StorageTrouble(error) from None
    return store


class TrialSender(StepSender):
    """Buffers what a call reports, until the actor calls `post` or `enclose`."""

    def __init__(self, courier: Courier, trial: Start, store: CheckpointStore | None) -> None:
        super().__init__(courier, trial.listener, trial.lease, trial.steps > 0)
        self._trouble: CheckpointError | None = None
        self._giving: GiveCheckpoint | None = None
        self._id = trial.id
        id, steps = trial.id, trial.steps
        if store is not None:
            self.destination = Destination(store, lambda count: new_file(id, steps + count))

    @property
    def news(self) -> str | None:
        """What is buffered: "checkpoint" if there is one, else "report", or None if nothing is."""
        return "checkpoint" if self._giving else "report" if self._unsent else None

    def post(self) -> None:
        """Send the buffer as messages, as a rank does, so that the scheduler sees them too."""
        super().flush()
        giving, self._giving = self._giving, None
        if giving is not None:
            super()._tell(giving)

    def enclose(self) -> Enclosed:
        """Empty the buffer for the call's return value, which needs no further messages."""
        with self._lock:
            rows, self._rows, self._unsent = self._rows, [], []
        giving, self._giving = self._giving, None
        return rows, None if giving is None else tuple(giving.piece)

    def flush(self) -> bool:
        return False

    def fetch_checkpoint(self, every: bool = False) -> Any:
        with resuming(self._id):
            checkpoint = super().fetch_checkpoint(every)
        if isinstance(checkpoint, Folder):
            # Delete the local copy with this sender. It would otherwise last as long as the actor,
            # which may resume thousands of trials.
            weakref.finalize(self, shutil.rmtree, os.fspath(checkpoint), True).atexit = False
        return checkpoint

    def raise_trouble(self) -> None:
        """Raise the store's error, if any, even if the trial's code has caught or wrapped it."""
        if self._trouble is not None:
            raise StorageTrouble(self._trouble) from None

    def _tell(self, question: Question[bytes | None]) -> None:
        assert isinstance(question, GiveCheckpoint)
        self._giving = question

    @contextmanager
    def _moving(self) -> Iterator[None]:
        try:
            with super()._moving():
                yield
        except CheckpointError as error:
            self._trouble = error
            raise
