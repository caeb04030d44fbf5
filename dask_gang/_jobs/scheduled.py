"""One job on the scheduler: turns news of its leases into `life`'s events, and does the effects."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from dask_gang._channel.messages import (
    Addressed,
    Ended,
    Problem,
    Question,
    Receiver,
    handles,
    is_expected,
    to_error,
    to_problem,
)
from dask_gang._channel.scheduler import Hub, Party
from dask_gang._data.scheduler import DataService
from dask_gang._errors import (
    GangError,
    LeaseLostError,
    WaitTimeoutError,
    WorkerLostError,
    WorkerNotBackError,
)
from dask_gang._gangs.messages import Homes, RankEnded
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._gangs.scheduler.inputs import InputService
from dask_gang._gangs.scheduler.names import waits_for_return
from dask_gang._gangs.scheduler.ranks import Ranks
from dask_gang._gangs.scheduler.reservations import ReservationService
from dask_gang._jobs import messages
from dask_gang._jobs.attempts import Attempts
from dask_gang._jobs.dossier import Dossier
from dask_gang._jobs.drivers import DriverService
from dask_gang._jobs.growth import Growth
from dask_gang._jobs.keeper import Keeper
from dask_gang._jobs.life import (
    ENDED,
    Headway,
    JobEvent,
    JobLife,
    JobState,
    at_checkpoint,
    event_for,
)
from dask_gang._jobs.record import CANCELLED_CODE, JobRecord, failure_code
from dask_gang._leases.lease import Lease
from dask_gang._leases.messages import LeaseGranted, Preempting
from dask_gang._leases.scheduler import LeaseService
from dask_gang._reports.messages import Reports
from dask_gang._spec import named_workers
from dask_gang._text import plural

T = TypeVar("T")

#: For how many seconds a restart waits for the old ranks to stop, if ``gang.drain.grace`` is off.
_DRAINING = 10
#: Ranks that heed their cancellation have stopped after this many seconds.
_MOMENT = 0.5
#: How the views label an attempt that ended with one of these events.
_OUTCOMES = {JobEvent.PREEMPT: "preempted", JobEvent.GROW: "grown"}
_DOING = {
    JobState.STARTING: "checks its data and its checkpoint",
    JobState.RESTARTING: "the job is about to start again",
}


class ScheduledJob(Receiver):
    """Owns one lease per attempt, and forwards their other messages to the job's owner."""

    def __init__(
        self,
        hub: Hub,
        request: messages.SubmitJob,
        dossier: Dossier,
        peer: Party,
        on_end: Callable[[JobRecord], object],
    ) -> None:
        self.id = request.id
        self.peer = peer
        self.dossier = dossier
        #: The keeper stands in for the client if the job is detached.
        self._keeper = peer if isinstance(peer, Keeper) else None
        if self._keeper is not None:
            self._keeper.on_failure = self.refuse
        self._hub = hub
        self._leases = hub.service(LeaseService)
        self._reservations = hub.service(ReservationService)
        self._request = request
        self._on_end = on_end
        self._life = JobLife(request.retries)
        self._data_check = hub.service(DataService).new_check(
            request.parts, request.tables, request.inputs
        )
        self._lease_numbers = itertools.count(len(dossier.record.attempts))
        self._attempts = Attempts(hub, request, dossier, peer)
        self._headway = Headway()
        #: The latest lease, whether that has yet to end, and whether ranks have begun under it.
        self._lease: Lease | None = None
        self._has_lease = self._has_begun = False
        self._drained = asyncio.Event()
        self._ranks: Ranks | None = None
        #: How many workers the latest lease was granted.
        self._size: int | None = None
        #: The latest event, the message for the owner if the job ends with it, and its text.
        self._event = JobEvent.SUBMIT
        self._news: Ended | RankEnded | None = None
        self._reason: str | None = None
        #: Whether the job has had to start again. If a failure caused the last restart,
        #: ``_failure`` is its message, which is raised should the next attempt be impossible.
        self._has_restarted = False
        self._failure: Ended | RankEnded | None = None
        #: The background work of the present state, which the next event cancels.
        self._task: asyncio.Task[None] | None = None

    def submit(self) -> None:
        if self._life.state in (JobState.NEW, JobState.RESTARTING):
            self._handle(JobEvent.SUBMIT)

    def recall(self) -> None:
        """Restore the counts from the job's record, which an earlier scheduler has written."""
        record = self.dossier.record
        self._life.failures, self._size, self._has_restarted = (
            record.retries_used,
            record.size,
            True,
        )

    def suspend(self) -> None:
        """Pause during ``client.restart()``, which has ended the lease, until `submit`."""
        if self._task is not None:
            self._task.cancel()

    def stop(self, why: str | None) -> None:
        """Cancel the job at the request of any client, and tell its owner why."""
        news = Ended(self.id, to_problem(LeaseLostError(f"{self.id} has ended: {why}")))
        self.peer.send(messages.CancelledByOther(self.id))
        self._handle(JobEvent.CANCEL, news, why)

    def stop_by_signal(self, number: int, why: str) -> None:
        """Signal the job's programs, and cancel the job when they have ended."""
        if self._life.state is JobState.RUNNING and self._ranks is not None:
            self._ranks.pass_signal(number, partial(self.stop, why))
        else:
            self.stop(why)

    def cancel(self, failure: str | None) -> None:
        """End the job at its owner's request. The owner already knows why, so gets no news."""
        self._handle(JobEvent.REFUSE if failure else JobEvent.CANCEL, reason=failure)

    def refuse(self, problem: Problem) -> None:
        self._handle(JobEvent.REFUSE, Ended(self.id, problem))

    @property
    def has_ended(self) -> bool:
        return self._life.state in ENDED

    @property
    def needs_futures(self) -> bool:
        return bool(self._request.keys or self._request.other_futures)

    def why_waiting(self) -> str | None:
        is_waiting = self._lease is not None and self._lease.waiting
        return self._leases.explainer.reason(self._lease) if self._lease and is_waiting else None

    def describe(self, lease: Lease) -> str:
        return _DOING.get(self._life.state, "") if lease is self._lease else ""

    def lease_freed(self, lease: Lease) -> None:
        if lease is self._lease:
            self._drained.set()

    # What the job's leases would send to a client comes here.

    def send(self, message: Addressed) -> None:
        if type(message) not in self.handlers:
            self._pass_on(message)
        elif self._has_lease and self._lease is not None and message.id == self._lease.id:
            self.receive(message)

    def ask(self, question: Question[T]) -> asyncio.Future[T]:
        assert isinstance(question, Addressed)
        question.id = self.id
        return self.peer.ask(question)

    def _pass_on(self, message: Addressed) -> None:
        message.id = self.id
        self.peer.send(message)

    @handles(Homes)
    def _on_homes(self, message: Homes) -> None:
        assert self._lease is not None
        self._attempts.place(message.homes, self._lease.names)

    @handles(Preempting)
    def _on_preempting(self, message: Preempting) -> None:
        """Ignore it: the ranks are told directly, and `_at_checkpoint` asks the lease."""

    @handles(LeaseGranted)
    def _on_granted(self, message: LeaseGranted) -> None:
        self._size = len(message.names)
        if self._keeper is not None:
            self.dossier.record.size = self._size
        self._pass_on(message)
        self._handle(JobEvent.GRANT)

    @handles(Reports)
    def _on_reports(self, message: Reports) -> None:
        self._attempts.note_reports(message)
        message.points = ()
        self._pass_on(message)

    @handles(RankEnded)
    def _on_rank_ended(self, message: RankEnded) -> None:
        if failure := message.reply[1]:
            who = "the driver" if self._request.is_driver else f"rank {message.index}"
            reason = f"{who} on {message.address} failed with {failure}"
            reason = failure if message.exited else reason  # An exit's text says who it was.
            self.dossier.note_traceback(message.index, message.traceback)
            self._handle(JobEvent.ERROR, message, reason)
        elif message.is_last:
            self._handle(JobEvent.FINISH, message)
        else:
            self._pass_on(message)

    @handles(Ended)
    def _on_ended(self, message: Ended) -> None:
        assert self._lease is not None
        error, outer = to_error(message.problem), self._lease.gang
        if self.peer.problem is not None:
            self._handle(JobEvent.CANCEL, reason=str(error))
        elif self._keeper is not None and self._hub.is_resetting:
            self._handle(JobEvent.PREEMPT, reason=str(error))
        elif outer is not None and (outer.life.aborted or outer.preempted):
            self._handle(JobEvent.REFUSE, message)
        elif isinstance(error, WaitTimeoutError) and self._lacks_workers():
            before = "" if self._failure is None else f"{self._failure_text()}. Then "
            self.refuse(to_problem(WorkerNotBackError(f"{before}{error}")))
        elif isinstance(error, ValueError):
            self._cannot_start(error)  # For example, only the lost worker had a required resource.
        elif self._is_hopeless(error):
            self._handle(JobEvent.LOSE, Ended(self.id, to_problem(self._headway.explain(error))))
        elif isinstance(error, WorkerLostError) and self._lease.departure is not None:
            self._handle(JobEvent.PREEMPT, message)  # A leaving worker went while its ranks exited.
        elif type(error) is GangError and self._life.state is JobState.RUNNING:
            # For example, a rank returned while its peers waited.
            self._handle(JobEvent.ERROR, message)
        else:
            self._handle(event_for(error), message)

    def _is_hopeless(self, loss: Exception) -> bool:
        if self._request.program or self._request.is_driver:
            # Programs and drivers may keep their progress in files that we do not see.
            return False
        return self._headway.is_hopeless(loss, self._attempts.checkpoints)

    # Events

    def _handle(
        self, event: JobEvent, news: Ended | RankEnded | None = None, reason: str | None = None
    ) -> None:
        """Pass an event to the state machine, and run its effects. ``news`` is for the job's owner.

        An effect may cause the next event at once, so such effects come last in their rows.
        """
        if self.has_ended:
            return
        effects = self._life.handle(event)
        if reason is None and isinstance(news, Ended):
            reason = ": ".join(news.problem)
        self._event, self._news, self._reason = event, news, reason
        if self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()
        for effect in effects:
            getattr(self, f"_{effect.name.lower()}")()

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        self._task = self._hub.background.start(work)

    def _cannot_start(self, error: Exception) -> None:
        """End the job with the failure that made it restart, or else with ``error``."""
        if self._failure is None:
            self.refuse(to_problem(error))
        else:
            self._handle(JobEvent.REFUSE, self._failure, self._failure_text())

    def _failure_text(self) -> str:
        failure = self._failure
        assert failure is not None
        return failure.problem[1] if isinstance(failure, Ended) else failure.reply[1]

    def _lacks_workers(self) -> str:
        spec = self._request.spec
        count = spec["min_size"] or spec["size"] or self._size or len(named_workers(spec))
        return self._reservations.lacks_workers(self._request, count)

    def _queue(self, lease: Lease, request: messages.SubmitJob) -> None:
        spec = lease.spec
        if not spec["workers"] and spec["min_size"] is None and self._size is not None:
            lease.spec = {**spec, "size": self._size}  # "All present workers" may be fewer now.
        self._handle(JobEvent.READY)
        if request.is_driver:
            return self._hub.service(DriverService).queue(lease, request)
        self._reservations.queue(lease, request)
        if self._keeper is not None and not spec["size"] and not spec["min_size"] and lease.names:
            # Record the size, or after a scheduler's restart "all workers" would be the first to
            # join.
            self._size = self.dossier.record.size = lease.count

    # Effects. Each method has the name of its `JobEffect`.

    def _request_lease(self) -> None:
        request = replace(self._request, id=f"{self.id}.{next(self._lease_numbers)}")
        self._request.pending = ()  # Only the first lease waits for the owner's pending futures.
        if self._lease is not None:
            # A job that has outlasted the gang around it belongs to the next gang out.
            outer = self._lease.gang
            while outer is not None and not outer.held and not outer.life.aborted:
                outer = outer.gang
            request.gang = None if outer is None else outer.id
            if self._lease.outcome == _OUTCOMES[JobEvent.PREEMPT]:
                request.place = self._lease.place
        try:
            drivers, gangs = self._hub.service(DriverService), self._reservations
            lease = (drivers.new_lease if request.is_driver else gangs.new_gang)(request, self.peer)
        except (GangError, ValueError) as error:
            return self.refuse(to_problem(error))
        # Inside a gang there is no waiting for a lost worker to return, since the loss ends that
        # gang.
        request.again = self._request.again = self._has_restarted and lease.gang is None
        if self._lease is not None:
            self._lease.alias = None
            self.peer.send(messages.JobWaits(self.id))
        lease.job, lease.alias, lease.idle_limit = self, self.id, None
        self._lease, self._has_lease, self._has_begun = lease, True, False
        self._drained = asyncio.Event()
        if (lack := self._lacks_workers()) and not waits_for_return(request.spec):
            return self._cannot_start(WorkerLostError(f"{lease.title} {lack}"))
        try:
            self._hub.service(InputService).when_ready(
                lease,
                request,
                lambda: self._queue(lease, request),
                request.keys,
                self._lacks_workers,
            )
        except Exception as error:
            self.send(Ended(lease.id, to_problem(error)))
            if not is_expected(error):
                raise

    def _check_data(self) -> None:
        lease = self._lease
        assert lease is not None
        self._data_check.on_missing = partial(self._hub.service(ExclusionService).admit, lease.id)

        async def check() -> None:
            try:
                # Even a job without retries starts again, after the planned end of a worker.
                await self._data_check.run(may_repeat=True)
                await self._attempts.prepare(lease)
                self._handle(JobEvent.BEGIN)
            except Exception as error:
                self._handle(event_for(error), Ended(self.id, to_problem(error)))
                if not is_expected(error):
                    raise

        self._in_background(check())

    def _start_ranks(self) -> None:
        lease, patience, growth = self._lease, self._request.grow_after, None
        assert lease is not None
        self._has_begun = True
        if lease.spec["min_size"] and lease.gang is None and patience is not None:
            growth = Growth(self._reservations, lease, patience)
            self._in_background(growth.keep_looking())
        self._ranks = self._attempts.begin(lease, partial(self._at_checkpoint, lease, growth))
        self._ranks.check_inputs = self._data_check.recheck

    def _end_lease(self) -> None:
        lease, had_lease, self._has_lease = self._lease, self._has_lease, False
        self._ranks = None
        if lease is None or not had_lease:
            return
        state = self._life.state
        if self._event is JobEvent.GROW:
            self._leases.revoke(lease, to_problem(GangError(self._reason)))
        if lease.id in self._leases.leases:  # A lease that was refused at once was never added.
            self._leases.release(lease, aborted=state is not JobState.DONE, failure=self._reason)
        self._record_outcome(lease)
        if self._has_begun:
            self._attempts.end(self._reason, goes_on=state not in ENDED)

    def _record_outcome(self, lease: Lease) -> None:
        state, restart = self._life.state, _OUTCOMES.get(self._event, "retried")
        lease.outcome = state.name.lower() if state in ENDED else restart
        lease.failure = self._reason
        self._leases.observers.notify("outcome_changed", lease)

    def _charge(self) -> None:
        if self._life.state is JobState.RESTARTING:
            self.dossier.record.retries_used = self._life.failures
            self.peer.send(messages.Retrying(self.id, self._life.failures, self._reason or ""))

    def _await_drain(self) -> None:
        self._has_restarted = True
        self._failure = None if self._event in _OUTCOMES else self._news
        if self._keeper is not None:
            self._keeper.save()

        async def wait() -> None:
            # Some jobs wait for their old ranks to stop. An elastic job would otherwise start on
            # the first few workers to come free, a job with data on workers that lack it, and a job
            # with timeout=0 would give up.
            spec = self._request.spec
            # The next driver needs the files and folders that the last one has locked.
            is_elastic = spec["min_size"] is not None or self._request.is_driver
            if self._has_begun and (is_elastic or self._request.parts or spec["timeout"] == 0):
                limit = (self._leases.recovery.grace or _DRAINING) if is_elastic else _MOMENT
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._drained.wait(), limit)
            self.submit()

        self._in_background(wait())

    def _conclude(self) -> None:
        if self._lease is not None and self._lease.outcome != self._life.state.name.lower():
            self._record_outcome(self._lease)  # The job has ended between two attempts.
        # A draining lease still refers to this job, so drop the call, which may be large.
        self._request.call, self._request.storage = b"", None
        if self._news is not None:
            self._pass_on(self._news)
        state: Any = self._life.state.name.lower()
        returncode = self._news.returncode if isinstance(self._news, RankEnded) else None
        code = {"done": 0, "cancelled": CANCELLED_CODE}.get(state, failure_code(returncode))
        error = self._reason or (None if state == "done" else "it was cancelled")
        record = self.dossier.record
        self._on_end(replace(record, state=state, ended=time.time(), error=error, exit_code=code))

    # Checkpoints

    def _at_checkpoint(self, lease: Lease, growth: Growth | None) -> None:
        spare = 0 if growth is None else growth.look()
        event = at_checkpoint(preempted=lease.preempted, may_grow=spare > 0)
        if event is JobEvent.PREEMPT:
            self._leases.give_way(lease)  # This may end the gang around the job too.
        elif event is JobEvent.GROW:
            self._handle(
                event, reason=f"it ended at a checkpoint, to add {plural(spare, 'worker')}"
            )
