"""The sending end, which each rank has."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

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


class Sender:
    """Any thread may call it, except that of the worker's loop."""

    def __init__(self, courier: transfer.Courier, run: str, rank: int) -> None:
        self._courier = courier
        self._origin = run, run, rank
        self._keeps_rows = rank == 0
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
        self._is_watched = self._is_closed = False

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
        """With a checkpoint, it returns when the owner has committed that."""
        latest = values.plain_metrics(metrics)
        rows = [values.dump_metrics(latest)] if self._keeps_rows else []
        data = None if checkpoint is None else transfer.dump(checkpoint)
        with self._one_at_a_time:
            with self._lock:
                was_watched, self._is_watched = self._is_watched, True
                self._rows += rows
                self._latest = latest
                self._count += 1
            if not was_watched:
                post(self._courier.loop, partial(self._look, time.monotonic()))
            self._unacknowledged += sum(map(len, rows))
            if data is not None:
                sent = self._courier.send(data)
                self._tell(messages.CommitCheckpoint(*self._origin, sent, self._count))
                self._has_committed, self._has_fetched, self._fetched = True, False, None
            elif self._unacknowledged > _WINDOW:
                self._tell(messages.Acknowledge(*self._origin))

    def checkpoint(self) -> Any:
        """The one from which the attempt started or, once this rank has given one, the latest."""
        with self._one_at_a_time:
            if not self._has_fetched:
                question = messages.GetCheckpoint(*self._origin, self._has_committed)
                self._fetched = self._courier.load(self._courier.ask(question))
                self._has_fetched = True
            return self._fetched

    def close(self) -> None:
        """Send the last reports."""
        self._is_closed, self._has_fetched, self._fetched = True, False, None
        self._flush()

    def _look(self, last_found: float) -> None:
        now, found = time.monotonic(), self._flush()
        with self._lock:
            if self._latest is None and (self._is_closed or now - last_found > _ALERT):
                self._is_watched = False
                return
        again = partial(self._look, now if found else last_found)
        self._courier.loop.call_later(_GATHERING if found else _LOOKING, again)

    def _flush(self) -> bool:
        """Send the reports that wait, and return whether there were any."""
        with self._lock:
            if self._latest is None:
                return False
            summary = values.summarize(self._latest)
            message = messages.Reports(*self._origin, self._rows, self._count, summary)
            self._courier.stream.send(message)
            self._rows, self._latest = [], None
            return True

    def _tell(self, question: Question[bytes | None]) -> None:
        self._flush()
        failure = self._courier.ask(question)
        self._unacknowledged = 0
        if failure:
            raise payload.load_error(failure)
