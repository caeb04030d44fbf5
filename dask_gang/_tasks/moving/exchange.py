"""A worker's links to other workers, on which it gives children away and takes theirs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from distributed.comm import Comm, connect
from distributed.core import Status

from dask_gang._channel.messages import Receiver, handles, to_problem
from dask_gang._channel.stream import greet, welcome
from dask_gang._channel.worker import Agent
from dask_gang._dask.patches import handling
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._tasks.arguments import Shared
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.job import Job
from dask_gang._tasks.messages import Origin, TakeFrom
from dask_gang._tasks.moving import link as messages
from dask_gang._tasks.moving import parcels, placed
from dask_gang._tasks.moving.cargo import Cargo
from dask_gang._tasks.moving.giver import Giver
from dask_gang._tasks.moving.link import Mover, WorkerLink
from dask_gang._tasks.moving.taker import Taker
from dask_gang._tasks.trees import WorkerTree
from dask_gang._values.messages import Sources, Supply
from dask_gang._values.pieces import Reference

_HANDLER = "gang_children"
_DIED = to_problem(WorkerLostError("the other worker has died"))
_HUNG_UP = to_problem(GangError("the other worker has hung up"))
#: A worker closes its links when it has had no job for this many seconds.
_UNUSED = 60


class Exchange(Receiver):
    """Opens and closes links, and passes their messages on to the `Giver` and the `Taker`.

    Use it on the worker's loop. ``new_tree`` makes a tree, and ``announce`` reports a tree to the
    scheduler.
    """

    def __init__(
        self,
        agent: Agent,
        engine: Engine,
        new_tree: Callable[[Origin], WorkerTree],
        announce: Callable[[WorkerTree], None],
    ) -> None:
        self.address: str = agent.worker.contact_address or agent.worker.address
        #: This worker's parts in the trees that have their roots elsewhere.
        self.branches: dict[str, WorkerTree] = {}
        self._agent, self._engine = agent, engine
        self._new_tree, self._announce = new_tree, announce
        self._links: set[WorkerLink] = set()
        self._dialled: dict[str, asyncio.Task[WorkerLink | None]] = {}
        #: How often the scheduler has said to stop taking children.
        self._stops = 0
        self._hang_up_timer: asyncio.TimerHandle | None = None
        #: The large arguments that have been sent or received, by name, for as long as anything
        #: here needs them.
        self._names: WeakValueDictionary[str, Shared] = WeakValueDictionary()
        self._mover = Mover(agent)
        self._giver = Giver(agent, engine, self._mover, self._names, announce)
        self._cargo = Cargo(agent)
        self._taker = Taker(agent, engine, self._mover, self._cargo, self._names, self._branch_for)
        agent.teardown.enter_context(handling(agent.worker.handlers, _HANDLER, self._answer))

    def close(self) -> None:
        self._hang_up()
        for link in list(self._links):
            self._link_ended(link)
        self.branches.clear()
        if self._hang_up_timer is not None:
            self._hang_up_timer.cancel()
        self._mover.close()

    def place(self, job: Job) -> None:
        """Make a Dask task of a child that cannot run in place. Any thread may call it."""
        self._mover.later(placed.submit, self._mover, job)

    def offer(self) -> tuple[str, ...]:
        return self._giver.offer()

    def is_awaited(self) -> bool:
        """Whether another worker has asked for children while the backlog here has some.

        Those are too new to be given, so the next review should come soon.
        """
        return bool(self._giver.wishes and self._engine.backlog.size)

    def is_receiving(self) -> bool:
        return bool(self._taker.arriving)

    def is_active(self) -> bool:
        """Whether there are jobs here, on their way here, or given to others."""
        has_given = self._giver.is_packing or any(link.given for link in self._links)
        return self._engine.is_active() or self.is_receiving() or has_given

    def review(self) -> bool:
        """Do the periodic work. Return `is_active` as it was before; if true, review again."""
        active = self.is_active()
        self._taker.review()
        if not self._engine.backlog.size:
            for link in self._links:
                if not link.given:
                    link.last_sent = ()
        if self._hang_up_timer is not None:
            self._hang_up_timer.cancel()
            self._hang_up_timer = None
        if self._links and not active:
            self._hang_up_timer = self._agent.loop.call_later(_UNUSED, self._hang_up_if_unused)
        return active

    def before_step(self) -> None:
        if self._giver.wishes:
            self._giver.before_step()
        self._mover.make_way()

    # The scheduler's orders

    def take_from(self, order: TakeFrom) -> Awaitable[None]:
        return self._take_from(order, self._stops)

    async def _take_from(self, order: TakeFrom, stops: int) -> None:
        with suppress(OSError):
            link = await self._link_to(order.giver)
            if stops != self._stops:
                return  # `stop_taking` was called while the link was being opened.
            if link.gangs != order.gangs:
                link.wanted_until = 0
            link.gangs, link.threads = order.gangs, order.threads
            self._taker.ask(link)

    def stop_taking(self) -> None:
        self._stops += 1
        self._taker.stop(self._links)

    def worker_lost(self, address: str) -> None:
        for link in [link for link in self._links if link.address == address]:
            link.close(_DIED)
            self._link_ended(link)

    def tree_over(self, id: str) -> None:
        self.branches.pop(id, None)

    def _branch_for(self, origin: Origin) -> WorkerTree:
        if (branch := self.branches.get(origin.id)) is None:
            branch = self.branches[origin.id] = self._new_tree(origin)
            self._announce(branch)
        return branch

    # Links

    async def _link_to(self, address: str) -> WorkerLink:
        if address not in self._dialled:
            self._dialled[address] = self._agent.background.start(self._dial(address))
        if (link := await asyncio.shield(self._dialled[address])) is None:
            raise OSError(f"worker {address} cannot be reached")
        return link

    async def _dial(self, address: str) -> WorkerLink | None:
        try:
            comm = await connect(address, **self._agent.worker.connection_args)
            wire = await greet(comm, "worker", self.address, self.address, handler=_HANDLER)
        except (OSError, GangError):
            del self._dialled[address]
            return None
        link = WorkerLink(wire, address, self.receive)
        self._links.add(link)
        serving = self._agent.background.start(self._serve(link))
        serving.add_done_callback(lambda _: self._dialled.pop(address))
        return link

    async def _answer(self, comm: Comm, role: str, id: str, label: str, plain_tcp: bool) -> Status:
        link = WorkerLink(await welcome(comm, plain_tcp), id, self.receive)
        self._links.add(link)
        if self._engine.closed:
            link.close(_HUNG_UP)
        await self._serve(link)
        return Status.dont_reply

    async def _serve(self, link: WorkerLink) -> None:
        self._engine.before_step = self.before_step
        try:
            await link.serve(_DIED)
        finally:
            self._link_ended(link)

    def _link_ended(self, link: WorkerLink) -> None:
        if link in self._links:
            self._links.remove(link)
            self._taker.link_ended(link)
            link.kept.clear()
            self._mover.later(self._giver.link_ended, link, link.problem == _DIED)
        if not self._links:
            self._engine.before_step = None

    def _hang_up_if_unused(self) -> None:
        if self._cargo.offered:
            self._hang_up_timer = self._agent.loop.call_later(_UNUSED, self._hang_up_if_unused)
        elif not self.is_active():
            self._hang_up()

    def _hang_up(self) -> None:
        for link in self._links:
            link.close(_HUNG_UP)

    # Messages from other workers

    @handles(messages.ReadShared)
    async def _read_shared(self, message: messages.ReadShared, link: WorkerLink) -> Reference:
        if (shared := self._names.get(message.name)) is None:
            raise GangError("no child needs that argument any more")
        if shared.bulk is not None:
            return shared.bulk.reference
        return await asyncio.wrap_future(self._mover.submit(parcels.reference_to, shared))

    @handles(Supply)
    def _supply(self, message: Supply, link: WorkerLink) -> Sources | None:
        return self._cargo.sources_for(message)

    @handles(messages.LargeOutcome)
    async def _large_outcome(self, message: messages.LargeOutcome, link: WorkerLink) -> None:
        if message.number in link.given:
            outcome = await self._cargo.fetch_result(link, message.outcome)
            self._outcomes(messages.Outcomes([(message.number, outcome)]), link)

    @handles(messages.WantChildren)
    def _want(self, message: messages.WantChildren, link: WorkerLink) -> None:
        self._giver.wish(link, message)

    @handles(messages.WantNoChildren)
    def _want_none(self, message: messages.WantNoChildren, link: WorkerLink) -> None:
        self._giver.withdraw(link)

    @handles(messages.Outcomes)
    def _outcomes(self, message: messages.Outcomes, link: WorkerLink) -> None:
        self._mover.later(self._giver.receive, link, message)

    @handles(messages.Children)
    def _children(self, message: messages.Children, link: WorkerLink) -> None:
        self._giver.withdraw(link)  # A worker with children to spare wants none.
        if (unpacking := self._taker.receive(link, message)) is not None:
            self._agent.background.start(unpacking)

    @handles(messages.CancelChildren)
    def _cancel(self, message: messages.CancelChildren, link: WorkerLink) -> None:
        self._taker.cancel(link, message.numbers)

    @handles(messages.ForgetShared)
    def _forget(self, message: messages.ForgetShared, link: WorkerLink) -> None:
        link.kept.pop(message.name, None)
