"""On the scheduler, gathers the ranks' checkpoints into steps, and has their owner commit those."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial

from dask_gang._channel.scheduler import Hub
from dask_gang._errors import CheckpointError
from dask_gang._leases.lease import Lease
from dask_gang._reports import messages
from dask_gang._reports.steps import Position, Step, Steps, Whereabouts
from dask_gang._reports.transfer import LOST
from dask_gang._values import payload

#: For how many seconds a rank's checkpoint waits for those of the others. The wait is bounded,
#: since a peer may in turn be waiting for this rank, in a way that cannot be seen.
_PATIENCE = 1
#: The shortest and the longest pause between two questions about where a rank is.
_FIRST_PAUSE, _LAST_PAUSE = 0.002, 0.25

_Step = Step[messages.Piece]


class Commits:
    """The checkpoints of one attempt. ``locate(rank)`` asks a rank for its `Position`."""

    def __init__(
        self,
        hub: Hub,
        lease: Lease,
        size: int,
        is_sharded: bool,
        locate: Callable[[int], asyncio.Future[Whereabouts | None]],
    ) -> None:
        #: Whether several ranks have given the latest checkpoint.
        self.is_sharded = is_sharded
        #: How many of the attempt's reports the latest checkpoint covers.
        self.covered = 0
        #: A hook that runs after each commit, before the ranks hear of it. It may end the lease.
        self.on_commit: Callable[[], object] = str
        self._hub = hub
        self._lease = lease
        self._size = size
        self._locate = locate
        self._steps: Steps[messages.Piece] = Steps(size, is_sharded)
        #: For each open step, the ranks' waits. Each gets the future of the owner's answer.
        self._waits: dict[_Step, list[asyncio.Future[asyncio.Future[bytes | None] | None]]] = {}
        self._following: set[int] = set()

    def give(self, message: messages.GiveCheckpoint) -> asyncio.Task[bytes | None]:
        """Take a rank's piece. This is no coroutine, to keep the order of the rank's messages."""
        closed = self._hub.loop.create_future()
        try:
            step = self._steps.give(message.rank, Position(*message.at), message.piece)
        except CheckpointError as error:
            closed.set_result(refusal := self._hub.loop.create_future())
            refusal.set_result(payload.dump_error(error))
        else:
            self._waits.setdefault(step, []).append(closed)
            if step not in self._steps.open:
                self._close(step)
            for rank in step.awaited - self._following:
                self._following.add(rank)
                self._hub.background.start(self._follow(rank))
        self._settle()
        return self._hub.background.start(self._answer(message.rank, closed))

    def returned(self, rank: int, reports: int) -> None:
        self._steps.returned(rank, reports)
        self._settle()

    async def _answer(
        self, rank: int, closed: asyncio.Future[asyncio.Future[bytes | None] | None]
    ) -> bytes | None:
        await asyncio.wait([closed], timeout=_PATIENCE)
        if not closed.done():
            self._steps.presume()
            self._settle()
        if closed.cancel() or (answer := closed.result()) is None:
            if not self._lease.held:
                return None
            # Wait for the owner anyway, or the rank's pieces could pile up for a frozen one.
            answer = self._lease.ask(messages.Acknowledge(self._lease.id, self._lease.id, rank))
        await asyncio.wait([answer])
        return None if answer.exception() else answer.result()

    async def _follow(self, rank: int) -> None:
        """Ask a rank where it is, for as long as a step waits for it."""
        pause = _FIRST_PAUSE
        try:
            while self._lease.held and any(rank in step.awaited for step in self._steps.open):
                started = time.monotonic()
                # Messages are ordered, so the rank's earlier pieces arrive before its answer.
                answer = self._locate(rank)
                await asyncio.wait([answer])
                if not answer.exception() and (found := answer.result()) is not None:
                    at, is_unwarned = found
                    if is_unwarned and self._lease.preempted:
                        # The rank might have given its shard too, had it heard of the preemption.
                        self._steps.expect_all()
                    self._steps.see(rank, Position(*at))
                    self._settle()
                if any(rank in step.awaited for step in self._steps.open):
                    await asyncio.sleep(started + pause - time.monotonic())
                    pause = min(2 * pause, _LAST_PAUSE)
        finally:
            self._following.remove(rank)

    def _settle(self) -> None:
        if not self._lease.held:
            return
        if self._steps.must_retract:
            self._steps.must_retract, self.covered = False, 0
            self._lease.tell(messages.Retract(self._lease.id))
        for step in self._steps.take_closed():
            self._close(step)

    def _close(self, step: _Step) -> None:
        waits = [wait for wait in self._waits.pop(step, ()) if not wait.done()]
        answer = None
        if step.is_dropped or LOST in map(tuple, step.pieces.values()):
            self._lease.tell(messages.DropPieces(self._lease.id, list(step.pieces.values())))
        else:
            whole = step.at.reports, self._size, step.pieces, step.presumed
            answer = self._lease.ask(messages.CommitStep(self._lease.id, *whole, bool(waits)))
            answer.add_done_callback(partial(self._committed, step))
        for wait in waits:
            wait.set_result(answer)

    def _committed(self, step: _Step, answer: asyncio.Future[bytes | None]) -> None:
        if not answer.exception() and answer.result() == b"" and self._lease.held:
            self.is_sharded, self.covered = len(step.pieces) > 1, step.at.reports
            self.on_commit()
