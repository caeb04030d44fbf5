"""Finds out whether workers reach each other on ports that the system chooses, as trainers need.

One worker listens for a moment and accepts nothing. Its peers connect, and send nothing.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from distributed.comm import get_address_host, get_address_host_port

from dask_gang._channel.messages import Message, Question, handles
from dask_gang._channel.scheduler import Peer, Service
from dask_gang._channel.worker import WorkerService
from dask_gang._errors import GangError

T = TypeVar("T")

#: The seconds that a connection may take, that a worker has to answer, and that a port is open.
_CONNECTING, _ANSWERING, _LISTENING = 3, 8, 20
#: Stands for the scheduler among workers' addresses, since XGBoost's tracker runs there.
SCHEDULER = "the scheduler"


class UsesOwnPorts(Message):
    """The rank with this id is setting up a framework's own connections."""

    id: str


class Listen(Question[int]):
    """The answer is a port of this worker that is open for a moment."""


class Dial(Question[Sequence[str]]):
    """For each host and port, the answer has why it cannot be reached, or "" if it can."""

    places: Sequence[tuple[str, int]]


class Route(NamedTuple):
    source: str
    target: str


class Probe(NamedTuple):
    source: str
    target: str
    #: "" if the connection was made, and None if one of the two has not answered the scheduler.
    problem: str | None


class ProbeWorkers(Question[Sequence[Probe]]):
    """Connect each worker to ``partners`` others. A `Probe` arrives as a plain tuple."""

    partners: int
    on_dask_ports: bool


def routes_among(workers: Collection[str], partners: int) -> list[Route]:
    """From each worker to all others, or to ``partners`` that are spread evenly around a ring."""
    ring = sorted(set(workers))
    others = len(ring) - 1
    steps = sorted({1 + others * i // partners for i in range(partners)}) if others else ()
    return [
        Route(source, ring[(index + step) % len(ring)])
        for index, source in enumerate(ring)
        for step in steps
    ]


def _listen(host: str) -> int:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    asyncio.get_running_loop().call_later(_LISTENING, server.close)
    return int(server.getsockname()[1])


async def _dial(host: str, port: int) -> str:
    host = host.strip("[]")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as line:
        line.setblocking(False)
        try:
            connecting = asyncio.get_running_loop().sock_connect(line, (host, port))
            await asyncio.wait_for(connecting, _CONNECTING)
        except asyncio.TimeoutError:
            with suppress(OSError):  # A busy loop sees its timer before it sees the connection.
                line.getpeername()
                return ""
            return "no answer"
        except OSError as error:
            is_lookup = isinstance(error, socket.gaierror) or not error.errno
            return str(error) if is_lookup else os.strerror(error.errno or 0).lower()
    return ""


class PortService(WorkerService):
    @handles(Listen)
    def _on_listen(self, message: Listen) -> int:
        try:
            return _listen(self.worker.ip)
        except OSError as error:
            raise GangError(f"cannot listen on {self.worker.ip}: {error}") from None

    @handles(Dial)
    async def _on_dial(self, message: Dial) -> list[str]:
        return await asyncio.gather(*(_dial(*place) for place in message.places))


class ProbeService(Service):
    @handles(ProbeWorkers)
    async def _on_probe(self, message: ProbeWorkers, peer: Peer) -> list[Probe]:
        # Workers with "inproc" addresses have no port of Dask's.
        workers = [a for a in self.hub.workers if not (message.on_dask_ports and "inproc:" in a)]
        return await self.probe(routes_among(workers, message.partners), message.on_dask_ports)

    async def probe(self, routes: Sequence[Route], on_dask_ports: bool = False) -> list[Probe]:
        targets = list({route.target for route in routes})
        found = await asyncio.gather(*(self._place_of(one, on_dask_ports) for one in targets))
        places = {target: place for target, place in zip(targets, found, strict=True) if place}
        by_source: dict[str, list[Route]] = {}
        for route in routes:
            if route.target in places:
                by_source.setdefault(route.source, []).append(route)
        problems: dict[Route, str] = {}

        async def dial(source: str, own: list[Route]) -> None:
            answers = await self._ask(source, Dial([places[route.target] for route in own]))
            problems.update(zip(own, answers or (), strict=False))

        await asyncio.gather(*(dial(*item) for item in by_source.items()))
        return [Probe(*route, problems.get(route)) for route in routes]

    async def _place_of(self, target: str, on_dask_port: bool) -> tuple[str, int] | None:
        if target == SCHEDULER:
            with suppress(OSError):
                return self.scheduler.ip, _listen(self.scheduler.ip)
            return None
        if on_dask_port:
            return get_address_host_port(target)
        port = await self._ask(target, Listen())
        return None if port is None else (get_address_host(target), port)

    async def _ask(self, address: str, question: Question[T]) -> T | None:
        if (worker := self.hub.workers.get(address)) is not None:
            with suppress(GangError, asyncio.TimeoutError):
                return await asyncio.wait_for(worker.ask(question), _ANSWERING)
        return None
