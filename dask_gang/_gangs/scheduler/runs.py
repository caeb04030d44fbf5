"""Starts the ranks of ``gang.run``, lets them meet in collectives, and ends them as one."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key

from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._channel.stream import Problem, to_problem
from dask_gang._errors import GangError, LeaseLostError
from dask_gang._gangs.scheduler import candidates
from dask_gang._gangs.scheduler.exclusion import ExclusionService
from dask_gang._locks.record import Record
from dask_gang._locks.scheduler import LeaseService
from dask_gang._text import listing

#: The member and the keys of each partition.
_Parts = Sequence[tuple[str, Sequence[Key]]]
#: Seconds for which a rank that leaves ``torch_group()`` keeps its sockets open for its peers.
_LINGER = 5


@dataclass
class _Run:
    record: Record
    members: Sequence[str]
    #: Index -> what frees its worker, for each rank that has not stopped.
    running: dict[int, Callable[[], None]] = field(default_factory=dict)
    #: Index -> (call, value), for each rank that waits in a collective.
    meeting: dict[int, tuple[str, Any]] = field(default_factory=dict)
    #: Index -> the inputs that it waits for.
    missing: dict[int, list[Key]] = field(default_factory=dict)
    #: The ranks that have left ``torch_group()`` before the others, and when the last does.
    left_torch: set[int] = field(default_factory=set)
    all_left_torch: asyncio.Event = field(default_factory=asyncio.Event)
    #: What peers are told, if it is more than that the run has ended.
    cause: Problem | None = None

    def ranks(self, indexes: Any) -> str:
        return listing([f"rank {index} on {self.members[index]}" for index in sorted(indexes)])

    def calls(self) -> str:
        callers = defaultdict(list)
        for index, (call, _) in self.meeting.items():
            callers[call].append(index)
        return "; ".join(f"{self.ranks(indexes)} in {call}" for call, indexes in callers.items())

    def describe(self) -> str:
        for index, keys in self.missing.items():
            if keys:
                return f"{self.ranks([index])} waits for its input {listing(keys, 3)}"
        if not self.meeting:
            return ""
        return (
            f"{self.calls()}, waiting for {self.ranks(self.running.keys() - self.meeting.keys())}"
        )


class RunService(Service):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        self._runs: dict[str, _Run] = {}
        self._leases.observers.append(self._observe)
        self._leases.take_requests("run", self._request)
        hub.handlers.update(
            meet=self._meet,
            leave_torch=self._leave_torch,
            locate=self._locate,
            rank_failed=self._rank_failed,
            rank_stopped=self._rank_stopped,
        )

    def _request(
        self,
        peer: Peer,
        job: bytes,
        keys: Sequence[Key],
        parts: _Parts,
        zipped: bool,
        attempt: int,
        **request: Any,
    ) -> None:
        gang = self._leases.enclosing(request["gang"])
        if gang is None:
            raise LeaseLostError("the gang's lease has ended")
        record = self._leases.new_record(peer, "run", gang.names, gang.count, request)
        run = _Run(record, gang.names)
        record.on_grant = lambda: self._start(
            run, parts, job=job, keys=keys, zipped=zipped, attempt=attempt
        )
        self._leases.open(record, request)

    def _start(self, run: _Run, parts: _Parts, **job: Any) -> None:
        record = run.record
        self._runs[record.id] = run
        record.on_grant, record.detail = None, run.describe
        record.on_end.append(lambda problem: self._cancel(run))
        shares = defaultdict(list)
        for home, part in parts:
            shares[home].append(part)
        for index, address in enumerate(run.members):
            label = f"rank {index} of {record.title}"
            run.running[index] = record.occupy(address, label)
            self.hub.workers[address].send(
                "rank_start",
                run=record.id,
                index=index,
                label=label,
                members=run.members,
                gang=record.gang and record.gang.id,
                parts=shares[address],
                **job,
            )
        self.hub.touch()

    def _cancel(self, run: _Run) -> None:
        """Tell the ranks that still run. Their answers show that their workers are alive."""
        record = run.record
        cause = run.cause or self._leases.fallen.get(record.id)
        for index in run.running:
            if (worker := self.hub.workers.get(run.members[index])) is not None:
                probe = worker.question("rank_cancel", run=record.id, problem=cause)
                probe.add_done_callback(asyncio.Future.exception)
                record.probes += (probe,)

    def _observe(self, event: str, record: Record) -> None:
        if event == "freed":
            self._runs.pop(record.id, None)

    def _live(self, id: str) -> _Run | None:
        run = self._runs.get(id)
        return run if run is not None and run.record.state == "held" else None

    def _meet(self, peer: Peer, run: str, index: int, call: str, value: Any) -> None:
        if (live := self._live(run)) is None:
            return
        live.meeting[index] = call, value
        if live.meeting[next(iter(live.meeting))][0] != call:
            self._fail(live, f"the ranks called different collectives: {live.calls()}")
        elif len(live.meeting) == len(live.members):
            meeting, live.meeting = live.meeting, {}
            values = [meeting[index][1] for index in range(len(meeting))]
            for address in live.members:
                self.hub.workers[address].send("rank_met", run=run, values=values)
        else:
            self._check_nobody_left(live)

    async def _leave_torch(self, peer: Peer, run: str, index: int) -> bool:
        """Whether the peers left soon too. If not, they may be waiting for this rank in torch."""
        if (live := self._live(run)) is None:
            return False
        all_left = live.all_left_torch
        live.left_torch.add(index)
        if len(live.left_torch) == len(live.members):
            all_left.set()
            live.left_torch, live.all_left_torch = set(), asyncio.Event()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(all_left.wait(), _LINGER)
        return all_left.is_set()

    def _check_nobody_left(self, run: _Run) -> None:
        if run.meeting and len(run.running) < len(run.members):
            left = set(range(len(run.members))) - run.running.keys()
            self._fail(run, f"{run.ranks(left)} returned and left peers waiting: {run.calls()}")

    def _fail(self, run: _Run, text: str) -> None:
        self._leases.end(run.record, to_problem(GangError(text)))

    def _rank_failed(self, peer: Peer, run: str, index: int, error: bytes, text: str) -> None:
        if (live := self._live(run)) is not None:
            live.cause = to_problem(GangError(f"{live.ranks([index])} failed with {text}"))
            self._leases.end(live.record, None, aborted=True)
            self.hub.background.start(self._report(live, index, error))

    async def _report(self, run: _Run, index: int, error: bytes) -> None:
        """A rank's error may be a mere echo of the death of a peer."""
        if problem := await self._leases.after_probes(run.record):
            run.record.notify("ended", problem=problem)
        else:
            left = run.left_torch - {index}
            note = f"By then, {run.ranks(left)} had left torch_group()." if left else ""
            run.record.notify("failed", index=index, error=error, note=note)

    def _rank_stopped(self, peer: Peer, run: str, index: int, result: bytes | None) -> None:
        self.hub.touch()
        if (state := self._runs.get(run)) is None:
            return
        state.running.pop(index)()
        if state.record.state == "held":
            state.record.notify("result", index=index, result=result)
            if state.running:
                self._check_nobody_left(state)
            else:
                self._leases.end(state.record, None)

    def _locate(self, peer: Peer, run: str, index: int, keys: Sequence[Key]) -> list[list[str]]:
        """Who holds each key. Nobody, if it is being computed again."""
        for key in keys:
            task = self.scheduler.tasks.get(key)
            if task is None or task.state in ("erred", "released"):
                why = "was lost or cancelled" if task is None else "failed or was released"
                raise GangError(f"the input {key!r} {why}")
        holders = [candidates.holders(self.scheduler, key) for key in keys]
        missing = [key for key, where in zip(keys, holders, strict=True) if not where]
        self.hub.service(ExclusionService).admit(run, missing)
        if (live := self._live(run)) is not None:
            live.missing[index] = missing
        return holders
