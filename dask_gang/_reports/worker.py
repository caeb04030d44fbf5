"""The sending end of reports and checkpoints: the one ``report`` of ranks and of trials."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from dask_gang._channel.messages import Question
from dask_gang._errors import CheckpointError
from dask_gang._reports import messages, transfer, values
from dask_gang._reports.progress import assemble
from dask_gang._reports.steps import Position
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import Batcher
from dask_gang._storage.folder import Folder, checksums
from dask_gang._storage.store import Blob, CheckpointStore
from dask_gang._values import payload

#: For how many seconds reports are batched, since a message costs far more than a report.
_GATHERING = 0.01
#: Waking the event loop also costs more than a report. So for `_ALERT` seconds after a report, the
#: loop polls for the next one every `_LOOKING` seconds.
_LOOKING, _ALERT = 0.04, 5
#: After this many bytes of reports the rank waits for the owner, so that they cannot pile up.
_WINDOW = 2**20
#: The most bytes of metrics that go inside a message, and so through the scheduler's memory.
_ROW_BYTES = 2**24
#: Of the reports in one message, at most so many are points of a curve.
_POINTS = 32


class Destination(NamedTuple):
    """A store that the worker reaches itself. ``name(n)`` names the file for the n-th report."""

    store: CheckpointStore
    name: Callable[[int], str]


class _Pickled(NamedTuple):
    frames: list[memoryview]
    #: For a `Folder`, the checksums of its files, if they may clash with another rank's.
    files: Mapping[str, int] | None


class Sender:
    """Sends reports and checkpoints. Any thread may use it, except the worker's event loop.

    A subclass says when reports leave, and what the code waits for after one. Without a
    ``destination``, checkpoints go to the owner and come from there.
    """

    #: How error messages refer to a report.
    _what = "the metrics"

    def __init__(
        self,
        courier: transfer.Courier,
        origin: tuple[str, str, int],
        size: int,
    ) -> None:
        """``origin`` has the fields of `messages.FromRank`."""
        #: Whether a checkpoint is being written to the destination, or read from there.
        self.is_moving = False
        self.destination: Destination | None = None
        self._courier = courier
        self._origin = origin
        self._size = size
        self._keeps_rows = origin[2] == 0
        #: This lock keeps each checkpoint together with its report, and guards the next two fields.
        self._one_at_a_time = threading.RLock()
        self._has_given = False
        #: The result of `checkpoint` for each value of ``every``.
        self._fetched: dict[bool, Any] = {}
        #: This lock guards the unsent reports. The event loop takes it too, so never block under
        #: it.
        self._lock = threading.Lock()
        self._count = 0
        self._rows: list[messages.Sent] = []
        self._unsent: list[dict[str, Any]] = []

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None, wait: bool = True) -> None:
        latest = values.plain_metrics(metrics)
        row = values.dump_metrics(latest, self._what) if self._keeps_rows else b""
        sent = row if len(row) <= _ROW_BYTES else self._send_large(row)
        with self._one_at_a_time:
            pickled = None if checkpoint is None else self._pickle(checkpoint, snapshot=not wait)
            with self._lock:
                self._count_report(pickled is not None)
                if sent:
                    self._rows.append(sent)
                self._unsent.append(latest)
            if pickled is None:
                self._reported(len(row))
            else:
                self._has_given, self._fetched = True, {}
                self._give(pickled, wait)

    def checkpoint(self, every: bool = False) -> Any:
        """The checkpoint from which the code started or, once it has given one, the latest."""
        with self._one_at_a_time:
            if every not in self._fetched:
                self._fetched[every] = self.fetch_checkpoint(every)
            return self._fetched[every]

    def fetch_checkpoint(self, every: bool = False) -> Any:
        """Like `checkpoint`, but without caching the result."""
        question = messages.GetCheckpoint(*self._origin, self._has_given, self._size, every)
        offer = self._courier.ask(question)
        while True:
            size, pieces = offer
            try:
                loaded = {rank: self._load(*piece) for rank, piece in pieces.items()}
            except CheckpointError:
                # Otherwise a commit has just replaced the file.
                if offer == (offer := self._courier.ask(question)):
                    raise
            else:
                return assemble(loaded, size, every) if loaded else [] if every else None

    def flush(self) -> bool:
        """Send the unsent reports, and return whether there were any."""
        with self._lock:
            return self._flush()

    def _flush(self) -> bool:
        if not self._unsent:
            return False
        summary, points = values.summarize(self._unsent[-1]), self._points()
        reports = messages.Reports(*self._origin, self._rows, self._count, summary, points)
        self._courier.stream.send(reports)
        self._rows, self._unsent = [], []
        return True

    def _points(self) -> list[messages.Point]:
        return []

    def _pickle(self, checkpoint: Any, snapshot: bool, what: str = "the checkpoint") -> _Pickled:
        frames = transfer.dump(checkpoint, what, snapshot)
        if not isinstance(checkpoint, Folder):
            return _Pickled(frames, None)
        return _Pickled(frames, checksums(checkpoint) if self._size > 1 else {})

    def _load(self, offered: Any, stored: tuple[str, int, int] | None) -> Any:
        if stored is None:
            return self._courier.load(offered)
        assert self.destination is not None
        with self._moving():
            return pickle.loads(self.destination.store.read(Blob(*stored)))

    def _hand_over(self, pickled: _Pickled, at: Position) -> None:
        self.flush()
        try:
            piece = self._deposit(pickled, at)
        except Exception:
            if self._size > 1:  # Otherwise the other ranks' pieces would pass for the whole step.
                self._courier.stream.send(messages.GiveCheckpoint(*self._origin, at, transfer.LOST))
            raise
        self._tell(messages.GiveCheckpoint(*self._origin, at, piece))

    def _deposit(self, pickled: _Pickled, at: Position) -> messages.Piece:
        if self.destination is None:
            return messages.Piece(self._courier.send(pickled.frames), None, pickled.files)
        store, name = self.destination
        with self._moving():
            blob = store.write(name(at.reports), pickled.frames, self._courier.check)
        return messages.Piece(None, blob[:3], pickled.files)

    @contextmanager
    def _moving(self) -> Iterator[None]:
        self.is_moving = True
        try:
            yield
        finally:
            self.is_moving = False

    def _count_report(self, has_checkpoint: bool) -> None:
        self._count += 1

    def _reported(self, size: int) -> None:
        """Called after a report of ``size`` bytes without a checkpoint has been queued."""

    def _give(self, pickled: _Pickled, wait: bool) -> None:
        raise NotImplementedError

    def _send_large(self, row: bytes) -> messages.Sent:
        raise NotImplementedError

    def _tell(self, question: Question[bytes | None]) -> None:
        raise NotImplementedError


class RankSender(Sender):
    """The sender of a rank. Unlike a trial, a rank waits only for its checkpoints' commits.

    ``collectives()`` returns how many collectives the rank has entered.
    """

    def __init__(
        self,
        courier: transfer.Courier,
        origin: tuple[str, str, int],
        size: int,
        collectives: Callable[[], int],
    ) -> None:
        super().__init__(courier, origin, size)
        self._count_collectives = collectives if size > 1 else int
        #: How many collectives came before the last report, and how many reports before those.
        self._collectives = self._earlier = 0
        #: The position of the checkpoint being stored and, with ``wait=False``, its future.
        self._giving: Position | None = None
        self._flight: Future[None] | None = None
        self._unacknowledged = 0
        self._batcher = Batcher(courier.loop, self.flush, _GATHERING, _ALERT, _LOOKING)

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None, wait: bool = True) -> None:
        with self._one_at_a_time:
            try:
                if self._flight is not None and (checkpoint is not None or self._flight.done()):
                    self.land()
            except CheckpointError:
                # A rank that catches the error must have made as many reports as its peers.
                super().report(metrics, checkpoint, wait)
                raise
            super().report(metrics, checkpoint, wait)

    def position(self) -> Position:
        """How far the rank has sent all its reports and checkpoints. Called on the event loop."""
        with self._lock:
            self._flush()
            if (giving := self._giving) is not None:
                return giving._replace(reports=giving.reports - 1)
            now = self._count_collectives()
            return Position(
                self._count, now, self._earlier if now == self._collectives else self._count
            )

    def fetch_checkpoint(self, every: bool = False) -> Any:
        self.land()
        return super().fetch_checkpoint(every)

    def land(self) -> None:
        """Wait for the checkpoint that is stored in the background, and raise its error."""
        flight, self._flight = self._flight, None
        if flight is not None:
            self._courier.wait(flight)

    def close(self) -> None:
        """Send the last reports."""
        self._fetched = {}
        self._batcher.stop_lingering()
        self.flush()

    def _points(self) -> list[messages.Point]:
        count = len(self._unsent) if self._keeps_rows else 0
        backs = reversed(range(0, count, count // _POINTS + 1))
        return [(self._count - back, values.numbers(self._unsent[-1 - back])) for back in backs]

    def _count_report(self, has_checkpoint: bool) -> None:
        if (now := self._count_collectives()) != self._collectives:
            self._collectives, self._earlier = now, self._count
        self._count += 1
        if has_checkpoint:
            self._giving = Position(self._count, now, self._earlier)

    def _give(self, pickled: _Pickled, wait: bool) -> None:
        def give() -> None:
            assert self._giving is not None
            try:
                self._hand_over(pickled, self._giving)
            finally:
                self._giving = None

        def give_in_background(flight: Future[None]) -> None:
            try:
                give()
            except BaseException as error:
                flight._settle(error=error)
            else:
                flight._settle()

        if wait:
            return give()
        self._flight = Future()
        name = "dask-gang: checkpoint"
        threading.Thread(None, give_in_background, name, [self._flight], daemon=True).start()

    def _send_large(self, row: bytes) -> messages.Sent:
        raise ValueError(
            f"the metrics take {len(row):,} bytes, and the limit is {_ROW_BYTES:,}. "
            "Pass large values as the checkpoint."
        )

    def _reported(self, size: int) -> None:
        self._batcher.poke()
        self._unacknowledged += size
        if self._unacknowledged > _WINDOW:
            self.flush()
            self._tell(messages.Acknowledge(*self._origin))

    def _tell(self, question: Question[bytes | None]) -> None:
        failure = self._courier.ask(question)
        self._unacknowledged = 0
        if failure:
            raise payload.load_error(failure)


class StepSender(Sender):
    """The sender of a trial. Its actor flushes it after each step, then waits for the runner."""

    _what = "the result"

    def __init__(
        self,
        courier: transfer.Courier,
        listener: str,
        lease: str,
        has_checkpoint: bool,
    ) -> None:
        super().__init__(courier, (listener, lease, 0), 1)
        self.started_afresh = not has_checkpoint
        #: The pickle of the trial's latest checkpoint if that is small, which saves fetching it.
        self._own = None if has_checkpoint else pickle.dumps(None)

    def save(self, checkpoint: Any, what: str) -> None:
        """Give a checkpoint for the last report."""
        self._give(self._pickle(checkpoint, False, what), wait=True)
        self._fetched = {}

    def fetch_checkpoint(self, every: bool = False) -> Any:
        return super().fetch_checkpoint() if self._own is None else pickle.loads(self._own)

    def _give(self, pickled: _Pickled, wait: bool) -> None:
        self._hand_over(pickled, Position(self._count, 0, 0))
        self._own = transfer.if_small(pickled.frames)

    def _send_large(self, row: bytes) -> messages.Sent:
        return self._courier.send([memoryview(row)])

    def _tell(self, question: Question[bytes | None]) -> None:
        self._courier.stream.send(question)
