"""Stops the ranks of an XGBoost or LightGBM fit on threads, all before the same round.

Nothing can interrupt a thread in native code, and a LightGBM rank whose peer has left waits for
ever. So each rank passes a `RoundGate` before every round. When the fit's turn is aborted, the
scheduler holds every gate, learns how far the furthest rank has got, and lets all of them go just
that far. A fit that is not stopped sends one message for each rank, and none for a round.
"""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from distributed import get_worker

from dask_gang._channel.messages import Message, Problem, Question, handles
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._channel.worker import Agent, WorkerService, agent_of
from dask_gang._errors import GangError
from dask_gang._leases.lease import Lease, LeaseObserver
from dask_gang._leases.scheduler import LeaseService
from dask_gang._reports.rounds import run_on_agent

T = TypeVar("T")

_STOPPED = "the training was stopped"


class JoinFit(Question[bool]):
    """The answer is true once all ``size`` ranks have asked, and false if the turn ends first.

    So no rank waits in the trainer's own rendezvous for one that was cancelled before it began.
    """

    fit: str
    turn: str
    size: int


class HoldFit(Question[int]):
    """Stops a rank from beginning further rounds. The answer is how many it has begun."""

    fit: str


class EndFit(Message):
    """The rank stops when it has done this many rounds."""

    fit: str
    rounds: int


class RoundGate:
    """The rank's thread calls `begin_round`, and the worker's loop calls the rest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._begun = 0
        self._is_held = False
        self._last: int | None = None

    def begin_round(self) -> bool:
        """Return whether the rank may train one more round. Block while the gate is held."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_held or self._last is not None)
            if self._last is not None and self._begun >= self._last:
                return False
            self._begun += 1
            return True

    def hold(self) -> int:
        with self._changed:
            self._is_held = True
            return self._begun

    def end_after(self, rounds: int) -> None:
        with self._changed:
            self._last = rounds
            self._changed.notify_all()


_gate: ContextVar[RoundGate | None] = ContextVar("dask_gang.round_gate", default=None)


def begin_round(before_leaving: Callable[[], object] = lambda: None) -> None:
    """Raise if the calling rank has to stop. Returning would pass a partial model off as whole."""
    if (gate := _gate.get()) is not None and not gate.begin_round():
        before_leaving()
        raise GangError(_STOPPED)


class StoppableFit(NamedTuple):
    """One fit of ``size`` ranks in a turn. It travels with their tasks."""

    id: str
    turn: str
    size: int

    @classmethod
    def in_turn(cls, turn: str, size: int) -> StoppableFit:
        return cls(f"fit-{uuid.uuid4().hex}", turn, size)

    def run_rank(self, train: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call ``train``, which has to call `begin_round` before each round."""
        # A child process needs no gate, since it is killed.
        if (agent := agent_of(get_worker())) is None:
            return train(*args, **kwargs)
        gates = agent.service(RoundGateService).gates
        token = _gate.set(gates.setdefault(self.id, RoundGate()))

        async def join() -> bool:
            return await agent.stream.ask(JoinFit(*self))

        try:
            if not run_on_agent(agent, join):
                raise GangError(_STOPPED)
            return train(*args, **kwargs)
        finally:
            _gate.reset(token)
            del gates[self.id]


class RoundGateService(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: The gate of each fit by its id, for as long as the fit's rank runs on this worker.
        self.gates: dict[str, RoundGate] = {}

    @handles(HoldFit)
    def _hold(self, message: HoldFit) -> int:
        gate = self.gates.get(message.fit)
        return 0 if gate is None else gate.hold()

    @handles(EndFit)
    def _end(self, message: EndFit) -> None:
        if (gate := self.gates.get(message.fit)) is not None:
            gate.end_after(message.rounds)

    def disconnected(self, problem: Problem) -> None:
        for gate in list(self.gates.values()):
            gate.end_after(0)


@dataclass
class _Joined:
    #: The answer to each `JoinFit`.
    started: asyncio.Future[bool]
    workers: list[Peer] = field(default_factory=list)


class FitService(Service, LeaseObserver):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._leases = hub.service(LeaseService)
        #: For each turn, its fits by their ids.
        self._fits: dict[Lease, dict[str, _Joined]] = {}
        self._leases.observers.append(self)

    @handles(JoinFit)
    async def _join(self, message: JoinFit, peer: Peer) -> bool:
        if (turn := self._leases.held(message.turn)) is None:
            return False
        fits = self._fits.setdefault(turn, {})
        fit = fits.setdefault(message.fit, _Joined(self.hub.loop.create_future()))
        fit.workers.append(peer)
        if len(fit.workers) == message.size:
            fit.started.set_result(True)
        return await asyncio.shield(fit.started)

    def lease_ended(self, lease: Lease) -> None:
        for id, fit in self._fits.pop(lease, {}).items():
            if not fit.started.done():
                fit.started.set_result(False)
            elif lease.life.aborted:
                self.hub.background.start(_stop(id, fit.workers))


async def _stop(fit: str, workers: list[Peer]) -> None:
    holds = (worker.ask(HoldFit(fit)) for worker in workers)
    # A lost worker answers with an error.
    answers = await asyncio.gather(*holds, return_exceptions=True)
    rounds = max((answer for answer in answers if isinstance(answer, int)), default=0)
    for worker in workers:
        worker.send(EndFit(fit, rounds))
