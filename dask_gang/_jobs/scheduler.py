"""The jobs of a scheduler. A job ends with its owner."""

from __future__ import annotations

from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._jobs import messages
from dask_gang._jobs.names import WorkerNames
from dask_gang._jobs.scheduled import ScheduledJob
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService


class JobService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        #: Those that have not ended, by id.
        self.jobs: dict[str, ScheduledJob] = {}
        self._names = WorkerNames(hub)
        hub.service(LeaseService).observers.append(self)

    @handles(messages.SubmitJob)
    def _submit(self, request: messages.SubmitJob, peer: Peer) -> None:
        job = ScheduledJob(self.hub, request, peer, self._names, on_end=self.jobs.pop)
        self.jobs[job.id] = job
        job.submit()

    @handles(messages.CancelJob)
    def _cancel(self, message: messages.CancelJob, peer: Peer) -> None:
        if job := self.jobs.get(message.id):
            job.cancel(message.failure)

    def lease_freed(self, lease: Lease) -> None:
        if isinstance(lease.job, ScheduledJob):
            lease.job.lease_freed(lease)

    def describe_lease(self, lease: Lease) -> str:
        return lease.job.describe(lease) if isinstance(lease.job, ScheduledJob) else ""

    def worker_changed(self, address: str) -> None:
        self._names.note(address)

    # The end of its lease has told every job but those that are between two attempts.

    def client_left(self, peer: Peer) -> None:
        for job in [job for job in self.jobs.values() if job.peer is peer]:
            job.cancel(None)

    def reset(self, problem: Problem) -> None:
        for job in list(self.jobs.values()):
            job.refuse(problem)
