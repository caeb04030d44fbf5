"""Relays reports and checkpoints to their owners. Of each lease it keeps only the latest report."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from dask_gang._channel.messages import Question, handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._errors import GangError
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._reports import messages
from dask_gang._reports.commits import Commits

T = TypeVar("T")

#: For each kind of question, the words with which `status` says what a rank waits for.
_ASKED_FOR: dict[type, str] = {
    messages.Acknowledge: "take its reports",
    messages.GiveCheckpoint: "take its checkpoint",
    messages.GetCheckpoint: "send its checkpoint",
    messages.EndRound: "take the report of its round",
}


@dataclass
class Activity:
    """The reports and waits of one run, or of a fit's turn. Times are those of `time.monotonic`."""

    attempt: int = 0
    #: How many reports each rank has made, and when it last reported or had an answer.
    counts: dict[int, int] = field(default_factory=dict)
    heard: dict[int, float] = field(default_factory=dict)
    #: For each rank that waits for the owner, the `_ASKED_FOR` of its open questions.
    asking: dict[int, list[str]] = field(default_factory=dict)
    #: The last report of the lowest rank that reports.
    latest: messages.Summary = field(default_factory=dict)
    reported: float | None = None
    checkpointed: float | None = None
    #: The rank that is persistently the last to reach collectives, and a sentence that says so.
    late_rank: int | None = None
    note: str | None = None
    #: Called after a commit and before the ranks hear of it, to decide whether the lease goes on.
    #: Without this, a preempted run or turn gives way, and for a trial its runner decides.
    on_checkpoint: Callable[[], object] | None = None

    #: None for a trial or a fit, which give their checkpoints straight to the owner.
    commits: Commits | None = None

    def note_report(self, rank: int, count: int, latest: messages.Summary) -> None:
        self.counts[rank], self.heard[rank] = count, time.monotonic()
        if rank == min(self.counts):
            self.latest, self.reported = latest, self.heard[rank]


async def _unless_owner_left(lease: Lease, answer: Awaitable[T]) -> T | None:
    """Await the owner's answer, or return None if the owner has left.

    A trial does not wait for the answer, so the end of its runner would be logged as an error.
    """
    peer = lease.peer
    try:
        return await answer
    except GangError:
        if peer is not None and peer.problem is None:
            raise
        return None


class ReportService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._activities: dict[Lease, Activity] = {}
        self._leases.observers.append(self)

    def activity(self, lease: Lease) -> Activity:
        """The `Activity` of a held lease, which is made on first use."""
        return self._activities.get(lease) or self._activities.setdefault(lease, Activity())

    def gather_checkpoints(self, lease: Lease, commits: Commits) -> None:
        """Route the checkpoints of a lease whose ranks have just started through ``commits``."""
        self.activity(lease).commits = commits
        commits.on_commit = partial(self._committed, lease)

    @handles(messages.Reports)
    def _reports(self, message: messages.Reports, peer: Peer) -> None:
        if (lease := self._leases.held(message.lease)) is None:
            return
        self.activity(lease).note_report(message.rank, message.count, message.latest)
        if message.rows:
            lease.tell(message)

    @handles(messages.Acknowledge)
    def _acknowledge(self, message: messages.Acknowledge, peer: Peer) -> Awaitable[object] | None:
        return self._relay(message)

    @handles(messages.GiveCheckpoint)
    def _give(self, message: messages.GiveCheckpoint, peer: Peer) -> Awaitable[object] | None:
        lease = self._leases.held(message.lease)
        if lease is None or (commits := self.activity(lease).commits) is None:
            return self._relay(message, commits=True)
        return self._while_asking(lease, message, commits.give(message))

    @handles(messages.EndRound)
    def _end_round(self, message: messages.EndRound, peer: Peer) -> Awaitable[object] | None:
        return self._relay(message, commits=message.checkpoint is not None)

    @handles(messages.GetCheckpoint)
    def _get(self, message: messages.GetCheckpoint, peer: Peer) -> Awaitable[object] | None:
        return self._relay(message)

    def _relay(self, message: messages.FromRank, commits: bool = False) -> Awaitable[object] | None:
        """Pass a rank's question on to the owner.

        This is not a coroutine, so that the question keeps its order among the rank's reports.
        """
        assert isinstance(message, Question)
        if (lease := self._leases.held(message.lease)) is None or lease.peer is None:
            return None

        def answered(answer: asyncio.Future[object]) -> None:
            failed = answer.cancelled() or answer.exception() or answer.result() != b""
            if commits and not failed and lease.held:
                self._committed(lease)

        answer: asyncio.Future[object] = lease.ask(message)
        answer.add_done_callback(answered)
        return _unless_owner_left(lease, self._while_asking(lease, message, answer))

    def _while_asking(
        self, lease: Lease, question: messages.FromRank, answer: asyncio.Future[T]
    ) -> asyncio.Future[T]:
        activity, rank, what = self.activity(lease), question.rank, _ASKED_FOR[type(question)]

        def answered(answer: object) -> None:
            activity.asking[rank].remove(what)
            if not activity.asking[rank]:
                del activity.asking[rank]
            activity.heard[rank] = time.monotonic()

        activity.asking.setdefault(rank, []).append(what)
        lease.wait_for_owner(answer)
        answer.add_done_callback(answered)
        return answer

    def _committed(self, lease: Lease) -> None:
        activity = self.activity(lease)
        activity.checkpointed = time.monotonic()
        if activity.on_checkpoint is not None:
            activity.on_checkpoint()
        elif lease.kind != "gang":
            self._leases.give_way(lease)

    def describe_lease(self, lease: Lease) -> str:
        if (activity := self._activities.get(lease)) is None or not activity.asking:
            return ""
        rank = min(activity.asking)
        is_trial = lease.kind == "gang" and activity.commits is None
        who = "its trial" if is_trial else f"rank {rank}"
        return f"{who} waits for its owner to {activity.asking[rank][0]}"

    def lease_ended(self, lease: Lease) -> None:
        self._activities.pop(lease, None)

    def report(self) -> dict[str, Any]:
        now = time.monotonic()
        return {
            "runs": [
                {
                    "id": lease.shown_id,
                    "name": lease.name or (lease.gang and lease.gang.name),
                    "attempt": one.attempt,
                    "reports": one.counts[min(one.counts)] if one.counts else 0,
                    "metrics": one.latest,
                    "age": None if one.reported is None else now - one.reported,
                    "checkpoint_age": None if one.checkpointed is None else now - one.checkpointed,
                    "late_rank": one.late_rank,
                    "reason": one.note,
                }
                for lease, one in self._activities.items()
                if one.counts or one.note
            ]
        }
