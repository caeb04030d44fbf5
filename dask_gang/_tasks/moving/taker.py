"""The side of a worker that asks for other workers' children, runs them and reports back.

The *giver* is the worker that they come from, and a *wish* is a `WantChildren` message to it.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, MutableMapping, Sequence
from functools import partial

import distributed
from distributed.core import Status

from dask_gang._channel.worker import Agent
from dask_gang._errors import GangError
from dask_gang._runtime.loops import post
from dask_gang._tasks.arguments import Shared, Sharing
from dask_gang._tasks.carrier import OUTSIDE, QUEUED
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.job import Job
from dask_gang._tasks.messages import Origin
from dask_gang._tasks.moving import parcels
from dask_gang._tasks.moving.cargo import Cargo
from dask_gang._tasks.moving.link import (
    Children,
    Mover,
    Outcomes,
    WantChildren,
    WantNoChildren,
    WorkerLink,
)
from dask_gang._tasks.moving.parcels import RETURNED, Outcome
from dask_gang._tasks.trees import WorkerTree
from dask_gang._values import payload
from dask_gang._values.pickling import Frames

#: An idle worker's wish for children stands for this many seconds.
STANDS = 1.0
#: A taker asks for the next batch when this many seconds of work are left.
_AHEAD = 0.06
#: The outcome of a call that took over `_WORTH_A_MESSAGE` seconds is sent at once, if at most
#: `_FEW` visitors are left for each slot. Other outcomes wait for `Taker.review`.
_WORTH_A_MESSAGE, _FEW = 0.01, 3
#: While visitors keep ending, their outcomes are collected for up to this many seconds.
_HELD = 0.2
#: Outcomes leave in messages of about this many bytes.
_MESSAGE_BYTES = 2**23


class _Unread(Exception):
    """The transfer of a large argument failed, as opposed to its unpickling."""


class Visitor(Job):
    """A child of another worker that runs on this one."""

    link: WorkerLink
    number: int
    seconds = 0.0
    _began: float | None = None

    def run(self) -> None:
        self._began = time.monotonic()
        super().run()

    def go_back(self) -> None:
        """Return the child to its giver, which queues any visitor that is cancelled here."""
        self.cancel()

    def note_end(self) -> None:
        if self._began is not None:
            self.seconds = time.monotonic() - self._began


class Taker:
    """Sends wishes, starts the visitors that arrive, and sends their outcomes back.

    Use it on the worker's loop. ``names`` has the large arguments by name, and ``branch_for`` finds
    or makes this worker's part of a tree.
    """

    def __init__(
        self,
        agent: Agent,
        engine: Engine,
        mover: Mover,
        cargo: Cargo,
        names: MutableMapping[str, Shared],
        branch_for: Callable[[Origin], WorkerTree],
    ) -> None:
        self._agent, self._engine, self._mover = agent, engine, mover
        self._cargo, self._names, self._branch_for = cargo, names, branch_for
        #: The links on which a wish may stand.
        self._asked: set[WorkerLink] = set()
        #: Where the latest batch came from, and how many batches are being unpacked.
        self._source: WorkerLink | None = None
        self.arriving = 0
        #: The visitors whose outcomes are to be sent. Any thread may append.
        self._ended: deque[Visitor] = deque()
        #: When outcomes were last sent, and how many were waiting at the latest review.
        self._sent_at, self._held = 0.0, 0

    # Asking

    def review(self) -> None:
        before, self._held = self._held, len(self._ended)
        more_follow = self._held > before and self._engine.backlog.size
        if self._ended and not (more_follow and time.monotonic() < self._sent_at + _HELD):
            self._mover.later(self.send_outcomes)
        if not self._idle_slots():
            self._withdraw()
        elif (link := self._source) is not None:
            self._source = None  # If that giver has no more, the scheduler finds another giver.
            self.ask(link)

    def ask(self, link: WorkerLink) -> None:
        """Ask for children if a slot is idle and no wish stands on ``link``."""
        now = time.monotonic()
        if link.gangs and link.wanted_until < now and (idle := self._idle_slots()):
            link.wanted_until = now + STANDS / 2
            self._asked.add(link)
            link.send(WantChildren(link.gangs, link.threads, self._engine.slots, idle, 0))

    def stop(self, links: Iterable[WorkerLink]) -> None:
        self._withdraw()
        for link in links:
            link.gangs = ()
            for visitor in self._unstarted(link):
                visitor.go_back()

    def _idle_slots(self) -> int:
        if self.arriving or self._agent.worker.status != Status.running:
            return 0
        return self._engine.idle_slots()

    def _withdraw(self) -> None:
        while self._asked:
            link = self._asked.pop()
            if link.wanted_until:
                link.wanted_until = 0
                link.send(WantNoChildren())

    def _unstarted(self, link: WorkerLink) -> list[Visitor]:
        """Take the visitors that have not started out of the backlog."""
        with self._engine.lock:
            queued = [job for job in visitors_from(link) if job.state is QUEUED]
            for job in queued:
                self._engine.backlog.remove(job, OUTSIDE)
        return queued

    # Receiving

    def receive(self, link: WorkerLink, message: Children) -> Coroutine[None, None, None] | None:
        link.wanted_until, self._source = 0, link
        link.low_mark = len(message.numbers) // 2 if message.has_more else 0
        if not message.numbers:
            self.ask(link)
            return None
        if not link.gangs or self._engine.is_full_of_ordinary_tasks():
            link.send(Outcomes([(number, RETURNED) for number in message.numbers]))
            return None
        self._withdraw()
        link.visitors.update(dict.fromkeys(message.numbers))
        shared = {name: self._shared(link, name) for name in message.shared}
        self.arriving += 1
        return self._unpack(link, message, self._branch_for(Origin(*message.origin)), shared)

    def _shared(self, link: WorkerLink, name: str) -> Shared:
        if (shared := self._names.get(name)) is None:
            # Only the link that first brings the argument keeps it alive. Otherwise two workers
            # could keep it for each other.
            shared = self._names[name] = link.kept[name] = Shared(None)
            shared.name = name
            shared.arrival = self._agent.background.start(self._read(link, shared))
        return shared

    async def _read(self, link: WorkerLink, shared: Shared) -> Exception | None:
        try:
            try:
                reference, blocks = await self._cargo.fetch_argument(link, shared)
            except (OSError, GangError) as error:
                raise _Unread from error
            await asyncio.wrap_future(self._mover.submit(parcels.thaw, shared, reference, blocks))
        except Exception as error:
            self._names.pop(shared.name or "", None)
            return error.with_traceback(None)
        return None

    async def _unpack(
        self, link: WorkerLink, message: Children, tree: WorkerTree, shared: dict[str, Shared]
    ) -> None:
        try:
            for argument in shared.values():
                if argument.arrival and (error := await asyncio.shield(argument.arrival)):
                    raise error
            await asyncio.wrap_future(self._mover.submit(self._start, link, message, tree, shared))
        except Exception as error:
            # A giver that could not be read from may still be there, and is to try again.
            unfit = (
                "unfit",
                f"the call cannot be unpickled: {payload.describe_error(error)}",
                0,
                False,
            )
            outcome: Outcome = RETURNED if isinstance(error, _Unread) else unfit  # type: ignore[assignment]
            link.send(Outcomes([(number, outcome) for number in message.numbers]))
            for number in message.numbers:
                link.visitors.pop(number, None)
        finally:
            self.arriving -= 1
            self._engine.changed()

    def _start(
        self, link: WorkerLink, message: Children, tree: WorkerTree, shared: dict[str, Shared]
    ) -> None:
        visitors, refused = [], []
        parent, sharing = Job(tree), Sharing(list(shared.values()))
        calls = parcels.unpack_calls(message.data, len(message.numbers), shared)
        for number, (call, used) in zip(message.numbers, calls, strict=True):
            job = Visitor(tree, parent, call.fn, call.arguments)
            _, _, job.inherited, job.retries, job.priority, job.backwards = call
            job.link, job.number = link, number
            job.shared, job.noted_in = used, sharing
            if used:
                job.has_futures = any(isinstance(x.value, distributed.Future) for x in used)
            job.when_done(partial(self._visitor_ended, job))
            visitors.append(job)
        with self._engine.lock:
            for job in visitors:
                # The child may have been cancelled, or the link may have ended, during the
                # unpickling.
                if job.number in link.visitors and not self._engine.closed:
                    link.visitors[job.number] = job
                    if link.gangs:  # Empty if the order to stop taking has come meanwhile.
                        tree.start(job)
                        continue
                refused.append(job)
        for job in refused:
            job.go_back()

    def cancel(self, link: WorkerLink, numbers: Sequence[int]) -> None:
        with self._engine.lock:
            jobs = [link.visitors.pop(number, None) for number in numbers]
        for job in filter(None, jobs):
            job.cancel()

    # Reporting

    def _visitor_ended(self, job: Visitor) -> None:
        """Queue the outcome of ``job`` for sending. This runs on the thread that ended the job."""
        job.note_end()
        with (engine := self._engine).lock:
            link = job.link
            if link.visitors.pop(job.number, None) is None:
                return
            self._ended.append(job)
        left = len(link.visitors)
        runs_out = left * job.seconds < _AHEAD * engine.slots and left <= link.low_mark
        if job.cancelled:
            self._mover.later(self.send_outcomes)
        elif left < engine.slots or (runs_out and job.seconds):
            link.low_mark = 0
            self._mover.urgently(partial(self._run_out, link))
        elif job.error is not None or (
            job.seconds > _WORTH_A_MESSAGE and left <= _FEW * engine.slots
        ):
            self._mover.later(self.send_outcomes)

    def _run_out(self, link: WorkerLink) -> None:
        engine, left = self._engine, len(link.visitors)
        if left and link.gangs and engine.backlog.size <= left and not engine.has_other_work():
            link.send(WantChildren(link.gangs, link.threads, engine.slots, 0, left))
        # The wish goes first, so that it stands when these outcomes let a parent spawn again.
        post(self._agent.loop, partial(self.ask, link))
        self.send_outcomes()

    def send_outcomes(self) -> None:
        """Pickle and send the outcomes of the visitors that have ended. Call it on the `Mover`."""
        outcomes: defaultdict[WorkerLink, list[tuple[int, Outcome]]] = defaultdict(list)
        size, self._sent_at, self._held = 0, time.monotonic(), 0
        while self._ended and size < _MESSAGE_BYTES:
            job = self._ended.popleft()
            outcome = RETURNED
            if not job.cancelled:
                outcome = parcels.pack_outcome(job.value, job.error, job.seconds, job.spawned > 0)
                size += parcels.size_of(outcome)
            job.value = job.error = None
            if isinstance(outcome[1], Frames):
                self._cargo.offer_result(job.link, job.number, outcome)
            else:
                outcomes[job.link].append((job.number, outcome))
        for link, some in outcomes.items():
            link.send(Outcomes(some))
        if size >= _MESSAGE_BYTES:
            self._mover.later(self.send_outcomes)

    def link_ended(self, link: WorkerLink) -> None:
        """Cancel the visitors from ``link``, since nobody is left to take their outcomes."""
        self._asked.discard(link)
        link.gangs = ()
        self._unstarted(link)  # Otherwise cancelling a running one would start the next.
        self.cancel(link, list(link.visitors))


def visitors_from(link: WorkerLink) -> list[Visitor]:
    return [job for job in list(link.visitors.values()) if isinstance(job, Visitor)]
