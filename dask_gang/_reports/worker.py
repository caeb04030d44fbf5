"""The sending end: the one ``report`` of ranks and of trials."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from dask_gang._bulk.packing import Bulk
from dask_gang._channel.messages import Question
from dask_gang._reports import messages, transfer, values
from dask_gang._runtime import payload
from dask_gang._runtime.loops import post

#: For how many seconds a report waits for others, since a message costs far more than a report.
_GATHERING = 0.01
#: Waking the loop also costs more than a report. So for `_ALERT` seconds after the last one, the
#: loop looks for the next by itself, at this interval.
_LOOKING, _ALERT = 0.04, 5
#: After this many bytes of reports the rank waits for the owner, or they might pile up on the way.
_WINDOW = 2**20
#: The most bytes of metrics that go inside a message, and so through the scheduler's memory.
_ROW_BYTES = 2**24


class Sender:
    """Any thread may call it, except that of the worker's loop.

    A subclass says when reports leave, and what the code waits for after one.
    """

    #: What errors call a report.
    _what = "the metrics"

    def __init__(self, courier: transfer.Courier, listener: str, lease: str, rank: int) -> None:
        self._courier = courier
        self._origin = listener, lease, rank
        self._keeps_rows = rank == 0
        #: It keeps each checkpoint together with its report, and guards the next three.
        self._one_at_a_time = threading.RLock()
        self._has_committed = False
        self._has_fetched = False
        self._fetched: Any = None
        #: It guards what has not been sent. The loop takes it too, so its holder never waits.
        self._lock = threading.Lock()
        self._count = 0
        self._rows: list[messages.Sent] = []
        self._latest: dict[str, Any] | None = None

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
        latest = values.plain_metrics(metrics)
        row = values.dump_metrics(latest, self._what) if self._keeps_rows else b""
        data = None if checkpoint is None else transfer.dump(checkpoint)
        sent = row if len(row) <= _ROW_BYTES else self._send_large(row)
        with self._one_at_a_time:
            with self._lock:
                if sent:
                    self._rows.append(sent)
                self._latest = latest
                self._count += 1
            if data is None:
                self._reported(len(row))
            else:
                self._commit(data)

    def checkpoint(self) -> Any:
        """The one from which the code started or, once it has given one, the latest."""
        with self._one_at_a_time:
            if not self._has_fetched:
                self._fetched, self._has_fetched = self.fetch_checkpoint(), True
            return self._fetched

    def fetch_checkpoint(self) -> Any:
        """`checkpoint`, without keeping it."""
        question = messages.GetCheckpoint(*self._origin, self._has_committed)
        return self._courier.load(self._courier.ask(question))

    def flush(self) -> bool:
        """Send the reports that wait, and return whether there were any."""
        with self._lock:
            if self._latest is None:
                return False
            summary = values.summarize(self._latest)
            message = messages.Reports(*self._origin, self._rows, self._count, summary)
            self._courier.stream.send(message)
            self._rows, self._latest = [], None
            return True

    def _commit(self, data: bytes | Bulk) -> None:
        self.flush()
        self._tell(messages.CommitCheckpoint(*self._origin, self._courier.send(data), self._count))
        self._has_committed, self._has_fetched, self._fetched = True, False, None

    def _send_large(self, row: bytes) -> messages.Sent:
        raise NotImplementedError

    def _reported(self, size: int) -> None:
        """A report of so many bytes, without a checkpoint, waits to be sent."""

    def _tell(self, question: Question[bytes | None]) -> None:
        raise NotImplementedError


class RankSender(Sender):
    """Nobody steers a rank, so it waits only until the owner has committed a checkpoint."""

    def __init__(self, courier: transfer.Courier, lease: str, rank: int) -> None:
        super().__init__(courier, lease, lease, rank)
        self._unacknowledged = 0
        self._is_watched = self._is_closed = False

    def close(self) -> None:
        """Send the last reports."""
        self._is_closed, self._has_fetched, self._fetched = True, False, None
        self.flush()

    def _send_large(self, row: bytes) -> messages.Sent:
        raise ValueError(
            f"the metrics take {len(row):,} bytes, and the limit is {_ROW_BYTES:,}. "
            "Pass large values as the checkpoint."
        )

    def _reported(self, size: int) -> None:
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            post(self._courier.loop, partial(self._look, time.monotonic()))
        self._unacknowledged += size
        if self._unacknowledged > _WINDOW:
            self.flush()
            self._tell(messages.Acknowledge(*self._origin))

    def _look(self, last_found: float) -> None:
        now, found = time.monotonic(), self.flush()
        with self._lock:
            if self._latest is None and (self._is_closed or now - last_found > _ALERT):
                self._is_watched = False
                return
        again = partial(self._look, now if found else last_found)
        self._courier.loop.call_later(_GATHERING if found else _LOOKING, again)

    def _tell(self, question: Question[bytes | None]) -> None:
        failure = self._courier.ask(question)
        self._unacknowledged = 0
        if failure:
            raise payload.load_error(failure)


class StepSender(Sender):
    """That of a trial. Its actor flushes it after each step, and then waits for the runner."""

    _what = "the result"

    def __init__(
        self, courier: transfer.Courier, listener: str, lease: str, has_checkpoint: bool
    ) -> None:
        super().__init__(courier, listener, lease, 0)
        self.started_afresh = not has_checkpoint
        #: The pickle of its latest checkpoint if that is small, which saves asking for it.
        self._own = None if has_checkpoint else pickle.dumps(None)

    def save(self, checkpoint: Any, what: str) -> None:
        """Give a checkpoint for the last report."""
        self._commit(transfer.dump(checkpoint, what))

    def fetch_checkpoint(self) -> Any:
        return super().fetch_checkpoint() if self._own is None else pickle.loads(self._own)

    def _commit(self, data: bytes | Bulk) -> None:
        super()._commit(data)
        self._own = data if isinstance(data, bytes) else None

    def _send_large(self, row: bytes) -> messages.Sent:
        return self._courier.send(transfer.offer(row))

    def _tell(self, question: Question[bytes | None]) -> None:
        self._courier.stream.send(question)
