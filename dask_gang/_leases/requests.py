"""Answers what clients say about leases, on the scheduler."""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from dask_gang._channel.messages import Ended, handles, to_problem
from dask_gang._channel.scheduler import Hub, Peer, Service
from dask_gang._errors import GangError, LeaseLostError, PreemptedError
from dask_gang._leases import messages
from dask_gang._leases.scheduler import LeaseService
from dask_gang._spec import time_limit_of

S = TypeVar("S")
A = TypeVar("A", bound=messages.Acquire)
_Handler = Callable[[S, A, Peer], None]

#: How many of the leases in a waiter's way are named at most.
_OBSTACLES = 1000


def handles_request(kind: type[A]) -> Callable[[_Handler[S, A]], _Handler[S, A]]:
    """Like `handles`, for a kind of `Acquire`. The handler's error is sent to the owner."""

    def mark(handler: _Handler[S, A]) -> _Handler[S, A]:
        @functools.wraps(handler)
        def handle(service: S, request: A, peer: Peer) -> None:
            try:
                handler(service, request, peer)
            except Exception as error:
                peer.send(Ended(request.id, to_problem(error)))
                if not isinstance(error, GangError | ValueError):
                    raise

        return handles(kind)(handle)

    return mark


class RequestService(Service):
    """Handles the messages that all kinds of lease share. Each feature opens its own leases."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._service = hub.service(LeaseService)

    @handles(messages.Release)
    def _on_release(self, message: messages.Release, peer: Peer) -> Awaitable[object] | None:
        if (lease := self._service.leases.get(message.id)) is None:
            return None
        self._service.release(lease, aborted=message.aborted, failure=message.failure)
        return self._service.after_probes(lease) if lease.probes else None

    @handles(messages.Renew)
    def _on_renew(self, message: messages.Renew, peer: Peer) -> None:
        if lease := self._service.held(message.id):
            self._service.renew(lease)

    @handles(messages.RestartLimit)
    def _on_restart_limit(self, message: messages.RestartLimit, peer: Peer) -> None:
        if (lease := self._service.held(message.id)) is None:
            return
        left = self._service.departures.least_time_left(lease.names)
        if lease.can_move and left < (time_limit_of(lease.spec) or -math.inf):
            why = f"{lease.title} had to move: a member ends before the next time limit"
            self._service.revoke(lease, to_problem(PreemptedError(why)))
        else:
            self._service.notices.restart_clock(lease)

    @handles(messages.WatchWanted)
    def _on_watch(self, message: messages.WatchWanted, peer: Peer) -> None:
        if lease := self._service.held(message.id):
            self._service.watch(lease)

    @handles(messages.CheckHeld)
    def _on_check_held(self, message: messages.CheckHeld, peer: Peer) -> None:
        if self._service.enclosing(message.id) is None:
            raise LeaseLostError(f"the gang {message.id} has ended: its owner has released it")

    @handles(messages.InTheWay)
    def _on_in_the_way(self, message: messages.InTheWay, peer: Peer) -> list[str]:
        if (lease := self._service.find(message.id)) is None or not lease.queued:
            return []
        return [id for _, id in self._service.allocator.explain(lease.id, _OBSTACLES).held]

    @handles(messages.ForceRelease)
    def _on_force_release(self, message: messages.ForceRelease, peer: Peer) -> None:
        if (lease := self._service.find(message.id)) is None:
            raise ValueError(
                f"there is no lease or request with the id {message.id!r}; see status()"
            )
        why = LeaseLostError(f"{lease.title} was ended with force_release by {peer.label}")
        if not lease.draining:
            self._service.revoke(lease, to_problem(why))
        elif lease.job is not None and message.id == lease.alias and not lease.job.has_ended:
            lease.job.refuse(to_problem(why))  # The job is between two attempts.
        else:
            self._service.stop_draining(lease)
