"""Starts the ranks of a job's attempts, and keeps what each attempt hands on to the next."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import cast

from dask_gang._channel.scheduler import Hub, Party
from dask_gang._data.parts import Parts, as_datasets
from dask_gang._gangs.messages import RunRanks
from dask_gang._gangs.scheduler.ranks import Ranks
from dask_gang._gangs.scheduler.runs import RunService
from dask_gang._jobs import messages
from dask_gang._jobs.dossier import Dossier
from dask_gang._jobs.keeper import Keeper
from dask_gang._leases.lease import Lease
from dask_gang._reports.commits import Commits
from dask_gang._reports.messages import Reports
from dask_gang._reports.scheduler import ReportService

#: The shortest time, in seconds, between two saves of a detached job's `Course`.
_COURSE_SAVING = 5


class Attempts:
    def __init__(
        self, hub: Hub, request: messages.SubmitJob, dossier: Dossier, peer: Party
    ) -> None:
        self._hub, self._request, self._dossier, self._peer = hub, request, dossier, peer
        self._keeper = peer if isinstance(peer, Keeper) else None
        #: How many checkpoints all attempts have committed.
        self.checkpoints = 0
        #: The request that the keeper has completed for the next attempt of a detached job.
        self._prepared: messages.SubmitJob | None = None
        #: How many reports the checkpoint covers from which the present attempt started.
        self._covered = request.covered
        self._course_saved = -math.inf
        self._commits: Commits | None = None
        #: For each partition of the data, the index of the member that gets it.
        self._places: Sequence[int] = ()

    def place(self, homes: Sequence[str], members: Sequence[str]) -> None:
        """Assign the partitions to members, given the worker where Dask has each (``homes``).

        A rank that resumes needs the partitions that it had, so the assignment must not depend on
        where Dask has put them this time.
        """
        spec = self._request.spec
        if spec["size"] or spec["min_size"] or self._request.path:
            self._places = [index % len(members) for index in range(len(homes))]
        elif not self._places:  # The caller may have placed them, and the size stays the same.
            positions = {address: index for index, address in enumerate(members)}
            self._places = [positions[home] for home in homes]

    async def prepare(self, lease: Lease) -> None:
        if self._keeper is not None:
            self._prepared = await self._keeper.prepare(lease)

    def begin(self, lease: Lease, on_checkpoint: Callable[[], None]) -> Ranks:
        request, self._prepared = self._prepared or self._request, None
        is_sharded = request.is_sharded
        if self._keeper is not None or self._commits is None:
            self._covered = request.covered
        else:
            is_sharded = self._commits.is_sharded
            self._covered += self._commits.covered
        number = len(self._dossier.record.attempts)
        attempt = self._dossier.begin_attempt(cast("Sequence[str]", lease.names), self._covered)
        self._peer.send(messages.AttemptBegan(request.id, attempt.workers, attempt.start))
        if self._keeper is not None:
            self._keeper.save()
        homes = tuple(lease.names[place] for place in self._places)
        parts = Parts(tuple(map(tuple, request.parts)), request.zipped, homes)
        datasets = as_datasets({None: parts})
        run = RunRanks(request.call, request.inputs, datasets, request.program, request.storage)
        run.retries = request.retries
        ranks = self._hub.service(RunService).start(lease, run, number, is_sharded)
        self._commits = ranks.commits

        def checkpointed() -> None:
            self.checkpoints += 1
            if self._keeper is not None and time.monotonic() > self._course_saved + _COURSE_SAVING:
                self._course_saved = time.monotonic()
                self._dossier.save_course()
            on_checkpoint()

        self._hub.service(ReportService).activity(lease).on_checkpoint = checkpointed
        return ranks

    def note_reports(self, message: Reports) -> None:
        if (course := self._dossier.course) is not None:
            course.add(self._covered, message.count, message.points, message.latest)

    def end(self, reason: str | None, goes_on: bool) -> None:
        attempt = self._dossier.end_attempt(reason, goes_on=goes_on)
        self._peer.send(messages.AttemptEnded(self._request.id, attempt.end or 0, reason))
