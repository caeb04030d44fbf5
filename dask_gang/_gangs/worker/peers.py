"""One rank's communication with its peers during one run, over the sockets of its `Mesh`.

The scheduler is told only when a rank has waited for a moment. From that it knows who waits for
whom, and names the ranks if they are in different collectives or one of them has returned.
"""

from __future__ import annotations

import asyncio
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from dask_gang._errors import GangError, WorkerLostError
from dask_gang._gangs import messages
from dask_gang._gangs.scheduler.pace import Late, Lateness
from dask_gang._gangs.worker.mesh import Mesh, PeerLost
from dask_gang._gangs.worker.neighbours import Neighbours
from dask_gang._gangs.worker.wiring import WiringService
from dask_gang._hosting.host import CallHost
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import together

#: For how many seconds a rank whose peer has hung up waits for the scheduler to name the cause.
_CAUSE_PATIENCE = 10
#: The least seconds between two messages about the same late rank.
_LATE_INTERVAL = 1
_LENGTH = 4
#: Below this many bytes, finding the ranks of a host and sharing memory take longer than sockets.
_WORTH_SHARING = 2**21


class Peers:
    def __init__(
        self, host: CallHost, rank: messages.OpenRank, wiring: WiringService, mesh: Mesh | None
    ) -> None:
        self.index, self.size = rank.index, len(rank.members)
        self.others = [(self.index + step) % self.size for step in range(1, self.size)]
        #: The connections to the peers, at first those of the gang's last run. None before any were
        #: made, and once they are broken.
        self.mesh = mesh
        #: How many collectives this rank has entered.
        self.count = 0
        self.met: Future[Sequence[Any]] = Future()
        self._neighbours: Neighbours | None = None
        self._host, self._rank, self._wiring = host, rank, wiring
        self._call = ""
        self._is_connected = self._has_told = False
        self._waited = 0.0
        self._lateness = Lateness()
        self._late: Late | None = None
        self._told_late = 0.0

    def meet(self, call: str, value: object) -> Sequence[Any]:
        """Exchange plain values through the scheduler, for set-up that needs no connections."""
        self._host.check()
        self.count += 1
        self.met = Future()
        self._host.stream.send(messages.Meet(self._host.id, self.count, call, value))
        return self._host.wait(self.met)

    @contextmanager
    def entered(self, call: str) -> Iterator[None]:
        """Wrap the part of a collective that uses the mesh. An error in it breaks the mesh."""
        self._host.check()
        if self._is_connected and self.mesh is None:
            raise GangError(f"{call} cannot work, because an earlier collective was interrupted")
        self.count += 1
        self._call, self._has_told = call, False
        try:
            if not self._is_connected:
                self._connect()
            yield
        except BaseException:
            # Close the sockets only at clean-up, or peers would fail before this rank's error is
            # known.
            if (mesh := self.mesh) is not None:
                self.mesh = None
                self._host.cleanups.append(mesh.close)
            self._host.stream.send(messages.Left(self._host.id, self.count - 1, broken=True))
            raise
        if self._has_told:
            self.tell_count()

    def neighbours(self, nbytes: int) -> Neighbours:
        """The `Neighbours` for a collective of ``nbytes``. All ranks must pass the same number."""
        if nbytes < _WORTH_SHARING or not self.others:
            return Neighbours(self)
        self._neighbours = self._neighbours or Neighbours.find(self)
        return self._neighbours

    def end(self) -> Mesh | None:
        """Let go of the run's shared memory, and hand over the connections for the next run."""
        mesh, self.mesh, self._neighbours = self.mesh, None, None
        return mesh

    def tell_count(self) -> None:
        self._host.stream.send(messages.Left(self._host.id, self.count))

    def announce(self, value: object) -> list[Any]:
        """Send every rank a small, plain value, and return the values of all ranks."""
        start = time.perf_counter()
        own = pickle.dumps((self._call, self._waited, value))
        message = [memoryview(len(own).to_bytes(_LENGTH, "big") + own)]
        heard: list[Any] = [(self._call, self._waited, value)] * self.size

        def read(peer: int) -> Iterator[memoryview]:
            yield memoryview(length := bytearray(_LENGTH))
            yield memoryview(body := bytearray(int.from_bytes(length, "big")))
            heard[peer] = pickle.loads(body)

        self._exchange(dict.fromkeys(self.others, message), {p: read(p) for p in self.others})
        self._waited = time.perf_counter() - start
        calls, waits, values = zip(*heard, strict=True)
        if len(set(calls)) > 1:
            self._await_verdict(GangError(f"the ranks called different collectives: {calls}"))
        if self.index == 0 and self.others:
            self._note_pace(waits)
        return list(values)

    def exchange(
        self,
        sources: Mapping[int, Sequence[memoryview]],
        targets: Mapping[int, Sequence[memoryview]],
    ) -> None:
        """Move large buffers, after an `announce` that has told all ranks their sizes."""
        self._exchange(sources, {peer: iter(views) for peer, views in targets.items()})

    def _exchange(
        self,
        sources: Mapping[int, Sequence[memoryview]],
        targets: Mapping[int, Iterator[memoryview]],
    ) -> None:
        assert self.mesh is not None
        try:
            self.mesh.exchange(sources, targets, self._waiting)
        except PeerLost as lost:
            (peer,) = lost.args
            where = f"rank {peer} on {self._rank.members[peer]}"
            self._await_verdict(
                WorkerLostError(f"lost the connection to {where}: {lost.__cause__}")
            )

    def _waiting(self) -> None:
        self._host.check()
        if not self._has_told:
            self._has_told = True
            self._host.stream.send(messages.Waiting(self._host.id, self.count, self._call))

    def _await_verdict(self, otherwise: GangError) -> None:
        """Wait for the scheduler to stop this rank with the true cause, or else raise our own."""
        self._waiting()
        self._host.run_on_loop(partial(asyncio.sleep, _CAUSE_PATIENCE))
        raise otherwise

    def _connect(self) -> None:
        self._is_connected = True
        mesh = self.mesh = self.mesh or Mesh(self._rank.mesh)
        if not (missing := [peer for peer in self.others if not mesh.has(peer)]):
            return
        rank = self._rank

        async def connect(peer: int) -> None:
            request = messages.Connect(rank.id, rank.run, rank.index, peer, rank.members[peer])
            mesh.add(peer, await self._wiring.connect(request))

        self._waiting()
        try:
            self._host.run_on_loop(lambda: together(map(connect, missing)))
        except WorkerLostError as error:
            self._await_verdict(error)

    def _note_pace(self, waits: Sequence[float]) -> None:
        """Tell the scheduler of a rank that is persistently late.

        ``waits`` has how long each rank waited in the previous announcement. The rank that waited
        least came last.
        """
        (least, last), (second, _), *_ = sorted(zip(waits, range(self.size), strict=True))
        if self._lateness.add(last, second - least) or self._late:
            before, late = self._late, self._lateness.late()
            is_news = (before and before.rank) != (late and late.rank)
            if is_news or (late and time.monotonic() - self._told_late > _LATE_INTERVAL):
                self._late, self._told_late = late, time.monotonic()
                self._host.stream.send(messages.LateRank(self._host.id, late))
