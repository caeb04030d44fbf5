"""The sending end, which a rank or a trainer's callback has."""

from __future__ import annotations

import asyncio
import pickle
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dask_gang._channel.stream import Stream
from dask_gang._errors import GangError
from dask_gang._reports import messages, transfer, values
from dask_gang._runtime import payload
from dask_gang._runtime.future import Work
from dask_gang._runtime.loops import post

#: For how many seconds a report waits for others, since a message costs far more than a report.
_GATHERING = 0.01
#: After this many bytes of reports the rank waits for the owner, or they might pile up on the way.
_WINDOW = 2**20


class Sender:
    """Any thread may call it, except that of the worker's ``loop``.

    ``run(work)`` runs a coroutine on that loop and waits for it. ``origin`` says where the reports
    go and for how long they are taken, and ``ranks`` how many senders there are.
    """

    def __init__(
        self,
        stream: Stream,
        loop: asyncio.AbstractEventLoop,
        run: Callable[[Work[Any]], Any],
        origin: transfer.Origin,
        ranks: int,
    ) -> None:
        self._stream = stream
        self._loop = loop
        self._run = run
        self._origin = origin
        self._keeps_rows = origin[2] == 0
        self._piece_bytes = transfer.piece_bytes(ranks)
        #: It keeps each checkpoint together with its report, and guards the next four.
        self._one_at_a_time = threading.RLock()
        self._unacknowledged = 0
        self._has_committed = False
        self._has_fetched = False
        self._fetched: Any = None
        #: It guards what has not been sent. The loop takes it too, so its holder never waits.
        self._lock = threading.Lock()
        self._count = 0
        self._rows: list[bytes] = []
        self._latest: dict[str, Any] | None = None

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
        """With a checkpoint, it returns when the owner has committed that."""
        latest = values.plain_metrics(metrics)
        rows = [values.dump_metrics(latest)] if self._keeps_rows else []
        frames = None if checkpoint is None else values.dump_checkpoint(checkpoint)
        with self._one_at_a_time:
            with self._lock:
                is_first = self._latest is None
                self._rows += rows
                self._latest = latest
                self._count += 1
            if is_first:
                post(self._loop, partial(self._loop.call_later, _GATHERING, self.flush))
            self._unacknowledged += sum(map(len, rows))
            if frames is not None:
                transfer.send(self._ask, self._origin, frames, self._piece_bytes)
                self._tell(messages.CommitCheckpoint(*self._origin, self._count))
                self._has_committed, self._has_fetched, self._fetched = True, False, None
            elif self._unacknowledged > _WINDOW:
                self.wait_for_owner()

    def flush(self) -> None:
        """Send the reports that wait for others. The loop may call this one."""
        with self._lock:
            if self._latest is not None:
                summary = values.summarize(self._latest)
                self._stream.send(messages.Reports(*self._origin, self._rows, self._count, summary))
                self._rows, self._latest = [], None

    def wait_for_owner(self) -> None:
        self._tell(messages.Acknowledge(*self._origin))

    def checkpoint(self) -> Any:
        """The one from which the attempt started or, once this rank has given one, the latest."""
        with self._one_at_a_time:
            if not self._has_fetched:
                latest = self._has_committed
                data = transfer.fetch(self._ask, self._origin, latest, self._piece_bytes)
                self._fetched, self._has_fetched = pickle.loads(data) if data else None, True
            return self._fetched

    def _tell(self, question: messages.ToOwner) -> None:
        self.flush()
        failure = self._ask(question)
        self._unacknowledged = 0
        if failure:
            raise payload.load_error(failure)

    def _ask(self, question: messages.ToOwner) -> bytes:
        async def ask() -> bytes | None:
            return await self._stream.ask(question)

        answer: bytes | None = self._run(ask)
        if answer is None:
            raise GangError("this attempt has ended, so its reports and checkpoints are refused")
        return answer
