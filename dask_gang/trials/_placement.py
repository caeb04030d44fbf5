"""Reserves gangs for trials, keeps them between trials, and gives them back.

Everything here runs on the client's loop.
"""

from __future__ import annotations

import asyncio
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cached_property

from distributed import Client

from dask_gang._errors import GangError, PreemptedError, WaitTimeoutError, WorkerLostError
from dask_gang._gangs.client.lease import GangLease
from dask_gang._hosting.actor import Actor
from dask_gang._leases.messages import WatchWanted
from dask_gang._runtime import clients
from dask_gang._runtime.future import Background
from dask_gang._runtime.loops import Callback
from dask_gang._spec import GangSpec
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._trial import Shape


class TrialGang:
    """A gang that runs one trial after another, in an actor on its first worker."""

    def __init__(self, shape: Shape, lease: GangLease) -> None:
        self.shape = shape
        self.lease = lease
        self.actor: Actor | None = None
        #: The call of a trial that is under way.
        self.call: asyncio.Task[object] | None = None
        #: Set once the request for the gang has been granted, queued or withdrawn.
        self.answered = asyncio.Event()
        #: Resolves when somebody else waits for one of the gang's workers.
        self.wanted: asyncio.Future[None] | None = None
        self.is_leaving = False

    @property
    def is_broken(self) -> bool:
        return self.lease.error is not None or bool(self.actor and self.actor.error)

    @property
    def must_go(self) -> bool:
        return (
            self.is_broken
            or self.lease.preempted
            or (self.wanted is not None and self.wanted.done())
        )

    def abandon_actor(self) -> None:
        if self.actor is not None:
            self.actor.abandon()


class Placement:
    """Owns the runner's gangs and its requests for more.

    ``changed`` is called when a gang comes or goes, and ``crashed`` when a request fails for good.
    """

    def __init__(
        self,
        name: str,
        experiment: Experiment,
        changed: Callback,
        crashed: Callable[[BaseException], None],
    ) -> None:
        self.idle: list[TrialGang] = []
        self._name = name
        self._specs: dict[Shape, GangSpec] = {}
        self._experiment = experiment
        self._changed = changed
        self._crashed = crashed
        self._requests: defaultdict[Shape, dict[TrialGang, asyncio.Task[None]]] = defaultdict(dict)
        #: The places in the queue that preempted gangs had. Later requests take them over, so that
        #: a trial which borrows workers is not starved by giving them back.
        self._places: defaultdict[Shape, list[int]] = defaultdict(list)
        self._held: set[TrialGang] = set()
        #: Whether any request has been granted, which proves that the named ``workers`` did exist.
        self._was_served = False

    @property
    def returning(self) -> bool:
        """Whether a gang is on its way from a trial back to `idle` or to the cluster."""
        return bool(self._returns.tasks)

    @cached_property
    def _returns(self) -> Background:
        return Background(asyncio.get_running_loop())

    def request(self, wanted: Counter[Shape], client: Client | None) -> None:
        """Make requests until as many are waiting for each shape as ``wanted`` says."""
        for shape, count in wanted.items():
            requests = self._requests[shape]
            while len(requests) < count:
                gang = TrialGang(shape, GangLease(clients.find_client(client), self._spec(shape)))
                gang.lease.requeues = True
                if self._places[shape]:
                    gang.lease.place = heapq.heappop(self._places[shape])
                # Waiting is worth a log line only if no trial of the shape can run, and only once.
                gang.lease.logs_wait = not requests and all(g.shape != shape for g in self._held)
                requests[gang] = asyncio.create_task(self._acquire(gang))

    def _spec(self, shape: Shape) -> GangSpec:
        if shape not in self._specs:
            spec = self._specs[shape] = self._experiment.settings.spec(shape)
            # All requests of a shape share one name, because a request does not mark a gang of its
            # own name as wanted.
            spec["name"] = (
                f"{spec['name'] or self._name} trials {self._experiment.id[:6]} on {shape}"
            )
        return self._specs[shape]

    def withdraw(self, keep: Counter[Shape]) -> None:
        for shape in self._requests:
            self._withdraw(shape, keep[shape])

    async def answered(self) -> None:
        """Wait until each request so far has been granted, queued or withdrawn."""
        for gang in [gang for requests in self._requests.values() for gang in requests]:
            await gang.answered.wait()

    def take(self, shape: Shape) -> TrialGang:
        """Take an idle gang, and prefer one that has an actor, which saves a set-up."""
        gang = min((g for g in self.idle if g.shape == shape), key=lambda g: g.actor is None)
        self.idle.remove(gang)
        return gang

    def put_back(self, gang: TrialGang, timeout: float | None = None) -> None:
        """Take a gang back from its trial. A call under way gets ``timeout`` seconds to end."""
        if gang.call is None and not gang.must_go and self._experiment.settings.reuse_actors:
            self.idle.append(gang)
        else:
            self._start(self._keep_if_possible(gang, gang.call, timeout))

    def release(
        self, gang: TrialGang, *, aborted: bool, cause: BaseException | None = None
    ) -> None:
        """Give a gang back. With ``aborted``, code that still runs on it ends as after Ctrl-C."""
        is_preempted = gang.lease.preempted and not (gang.lease.out_of_time or gang.is_leaving)
        if is_preempted:
            self._keep_place(gang)
        if is_preempted or (gang.must_go and gang.lease.error is None):
            # Withdraw our requests: being older than the other user's, they would get the workers.
            self._withdraw(gang.shape, keep=0)
        if gang in self.idle:
            self.idle.remove(gang)
        gang.is_leaving = True
        self._start(self._release(gang, aborted, cause))

    def limit_cleanups(self, seconds: float) -> None:
        """Abandon those of the present gangs that are still cleaning up after ``seconds``."""

        def abandon(gang: TrialGang) -> None:
            if gang.is_leaving:
                gang.abandon_actor()

        for gang in self._held:
            asyncio.get_running_loop().call_later(seconds, abandon, gang)

    def _withdraw(self, shape: Shape, keep: int) -> None:
        """Withdraw all but the ``keep`` oldest requests. A grant that races with this is undone."""
        while len(self._requests[shape]) > keep:
            gang, acquiring = self._requests[shape].popitem()
            acquiring.cancel()
            gang.answered.set()
            self._keep_place(gang)

    def _keep_place(self, gang: TrialGang) -> None:
        if gang.lease.place is not None:
            heapq.heappush(self._places[gang.shape], gang.lease.place)

    async def _acquire(self, gang: TrialGang) -> None:
        requests = self._requests[gang.shape]
        try:
            gang.lease.on_queued = gang.answered.set
            await gang.lease.take(again=self._was_served)
        except Exception as error:
            # Ask again if the gang was preempted as soon as it was granted, if a named worker is
            # lost and may come back, or if the request timed out behind our own trials.
            asks_anew = (
                isinstance(error, PreemptedError)
                or (isinstance(error, WorkerLostError) and self._was_served)
                or (
                    isinstance(error, WaitTimeoutError)
                    and any(g.shape == gang.shape for g in self._held)
                )
            )
            if requests.pop(gang, None):
                self._changed() if asks_anew else self._crashed(error)
        else:
            del requests[gang]
            self._was_served = True
            self._held.add(gang)
            self.idle.append(gang)
            self._watch(gang)
            gang.lease.on_lost(lambda error: self._lost(gang, error))
            self._changed()
        finally:
            gang.answered.set()

    def _watch(self, gang: TrialGang) -> None:
        gang.wanted = gang.lease.wanted()
        gang.wanted.add_done_callback(lambda _: self._changed())

    def _lost(self, gang: TrialGang, error: Exception) -> None:
        if gang.call is not None:
            gang.call.cancel()
        elif gang.lease.channel.problem is not None and not gang.is_leaving:
            # The connection is lost. No call is running to raise that, and a closed client never
            # takes another step.
            self._crashed(error)
        elif gang in self.idle:
            self.release(gang, aborted=True)

    async def _keep_if_possible(
        self, gang: TrialGang, call: asyncio.Task[object] | None, timeout: float | None
    ) -> None:
        """Wait for the gang's last call, and then make the gang idle or release it."""
        if call is not None:
            await asyncio.wait([call], timeout=timeout)
            if call.cancel():  # The call has outlasted the timeout.
                gang.abandon_actor()
            if not call.done() or call.cancelled() or call.exception() is not None:
                return self.release(gang, aborted=True)
        if gang.must_go and gang.lease.error is None:
            # Whoever wanted the workers may have got others since, and a new set-up can be slow. So
            # watch again: if they still wait, `Wanted` arrives before the answer to `WatchWanted`.
            self._watch(gang)
            with suppress(GangError):
                await gang.lease.channel.ask(WatchWanted(gang.lease.id))
        # Without `reuse_actors`, a new actor is not enough: a gang keeps processes and
        # `rank.state`.
        if gang.must_go or not self._experiment.settings.reuse_actors:
            self.release(gang, aborted=False)
        else:
            self.idle.append(gang)

    async def _release(self, gang: TrialGang, aborted: bool, cause: BaseException | None) -> None:
        try:
            if gang.actor is not None and gang.actor.error is None and gang.lease.error is None:
                for topic, text in (await gang.actor.call("close")).items():
                    self._experiment.notice(topic, text)
                await gang.actor.close()
        except GangError:
            aborted = True
        finally:
            gang.abandon_actor()
            self._held.remove(gang)
            await gang.lease.release(aborted=aborted, cause=cause)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._returns.start(work).add_done_callback(lambda _: self._changed())
