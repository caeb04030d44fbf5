"""The executor: runs trainables on their gangs, and caches both. It runs on the client's loop."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from distributed import Client

from dask_gang._actors.client import Actor
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._gangs.client.gang import Gang
from dask_gang._locks.lease import Lease
from dask_gang.trials._ledger import Ledger
from dask_gang.trials._placement import Placement
from dask_gang.trials._trainable import Host, Trainable
from dask_gang.trials._trial import Shape, Trial

Kind = Literal["restored", "result", "saved", "failed", "missed", "crashed"]

#: After this many misses in a row, it may well be importing the trainable that kills workers.
_MOST_MISSES = 5


@dataclass(eq=False)
class Slot:
    """A gang, and the actor on its first worker."""

    shape: Shape
    gang: Gang
    lease: Lease
    actor: Actor | None = None
    #: The call that is under way.
    call: asyncio.Task[Any] | None = None
    #: Ends when somebody else waits for one of the workers.
    wanted: asyncio.Task[None] | None = None
    retiring: bool = False

    @property
    def must_go(self) -> bool:
        return self.lease.error is not None or (self.wanted is not None and self.wanted.done())


@dataclass(eq=False)
class Run:
    """A trial's stay on a slot. It has one call under way, or else one event not yet handled."""

    trial: Trial
    slot: Slot
    #: The steps that the trainable has behind it.
    steps: int
    #: Whether its configuration has been sent to the actor.
    begun: bool = False


@dataclass
class Event:
    """How a call ended.

    After "failed" the trial is at fault, and after "crashed" the runner. After "missed" nobody is:
    the workers were gone before the trial got to them.
    """

    run: Run
    kind: Kind
    value: Any


class Executor:
    """``post`` gets each event of a trial, and ``changed`` is called when a slot comes or goes."""

    def __init__(
        self,
        client: Client,
        trainable: type[Trainable],
        ledger: Ledger,
        *,
        post: Callable[[Event], None],
        changed: Callable[[], None],
        crashed: Callable[[Exception], None],
    ) -> None:
        self.runs: dict[Trial, Run] = {}
        name = f"{trainable.__name__} trials {ledger.id[:6]}"
        self.placement = Placement(client, name, self._add_slot, crashed)
        self._client = client
        self._trainable = trainable
        self._ledger = ledger
        self._post = post
        self._changed = changed
        self._crashed = crashed
        self._misses = 0
        self._slots: set[Slot] = set()
        self._idle: defaultdict[Shape, list[Slot]] = defaultdict(list)
        self._background: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        """Whether a slot is on its way from a trial to the cache or to the cluster."""
        return bool(self._background)

    @property
    def has_idle(self) -> bool:
        return any(self._idle.values())

    def has_slot(self, shape: Shape) -> bool:
        return bool(self._idle[shape])

    def start(self, trial: Trial) -> None:
        """Set the trial up from its checkpoint, on a cached slot."""
        slots = self._idle[trial._shape]
        slot = next((slot for slot in slots if slot.actor is not None), slots[0])
        slots.remove(slot)
        run = self.runs[trial] = Run(trial, slot, trial._saved_steps)
        self._call(run, "restored", self._begin(run))

    def step(self, run: Run) -> None:
        assert run.slot.actor is not None
        self._call(run, "result", run.slot.actor.call("step"))

    def save(self, run: Run) -> None:
        self._call(run, "saved", self._save(run))

    def finish(self, run: Run, *, healthy: bool = True, patience: float | None = None) -> None:
        """Free the slot. A call under way gets ``patience`` seconds to end, and no event."""
        del self.runs[run.trial]
        if run.slot.call is not None:
            self._start(self._drain(run.slot, run.slot.call, patience))
        else:
            self._recycle(run.slot, healthy)

    def trim(self, needed: Callable[[Shape], bool]) -> None:
        """Give back the cached slots that we do not need, or that somebody else does."""
        for shape, slots in self._idle.items():
            for slot in [slot for slot in slots if slot.must_go or not needed(shape)]:
                slots.remove(slot)
                self._give_back(slot, healthy=True)

    def limit_cleanups(self, seconds: float) -> None:
        """Of the slots that we have now, abandon those that are then still cleaning up."""
        slots = set(self._slots)

        def abandon() -> None:
            for slot in slots & self._slots:
                if slot.retiring and slot.actor is not None:
                    slot.actor.abandon()

        if slots:
            asyncio.get_running_loop().call_later(seconds, abandon)

    # Calls

    def _call(self, run: Run, kind: Kind, call: Coroutine[Any, Any, Any]) -> None:
        run.slot.call = asyncio.create_task(call)
        run.slot.call.add_done_callback(partial(self._called, run, kind))

    def _called(self, run: Run, kind: Kind, call: asyncio.Task[Any]) -> None:
        run.slot.call = None
        error = GangError("the call was cancelled") if call.cancelled() else call.exception()
        if self.runs.get(run.trial) is not run:
            if error is None and kind == "saved":
                self._ledger.checkpoints.discard(call.result())
        elif error is None:
            self._post(Event(run, kind, call.result()))
        elif isinstance(error, _StorageError):
            self._post(Event(run, "crashed", error.__cause__))
        else:
            error = run.slot.lease.error or error
            self._post(Event(run, self._blame(run, error), error))

    def _blame(self, run: Run, error: BaseException) -> Kind:
        if run.slot.lease.channel.problem is not None:
            return "crashed"  # Without the scheduler every trial would fail.
        if run.begun or not isinstance(error, WorkerLostError) or self._misses >= _MOST_MISSES:
            return "failed"
        self._misses += 1
        return "missed"

    async def _begin(self, run: Run) -> None:
        slot, checkpoint = run.slot, run.trial._checkpoint
        state = None if checkpoint is None else await self._ledger.checkpoints.read(checkpoint)
        if slot.actor is None:
            slot.actor = await Actor.create(
                self._client,
                slot.gang.workers[0],
                Host,
                (self._trainable, slot.gang, self._ledger.settings.reuse_actors),
                label=self._trainable.__name__,
                gang=slot.lease.id,
            )
        if slot.actor.error is None:
            run.begun, self._misses = True, 0
        self._pass_on(await slot.actor.call("begin", run.trial.config, state))

    async def _save(self, run: Run) -> Any:
        assert run.slot.actor is not None
        state = await run.slot.actor.call("save")
        try:
            return await self._ledger.checkpoints.write(run.trial.id, run.steps, state)
        except OSError as error:
            raise _StorageError from error

    def _pass_on(self, notices: dict[str, str]) -> None:
        for topic, text in notices.items():
            self._ledger.notice(topic, text)

    # Slots

    def _add_slot(self, shape: Shape, gang: Gang) -> None:
        assert gang._lease is not None
        slot = Slot(shape, gang, gang._lease)
        self._watch(slot)
        self._slots.add(slot)
        self._idle[shape].append(slot)
        slot.lease.on_lost(lambda _: self._lost(slot))
        self._changed()

    def _watch(self, slot: Slot) -> None:
        slot.wanted = asyncio.create_task(slot.lease.wanted())
        slot.wanted.add_done_callback(lambda _: self._changed())

    def _lost(self, slot: Slot) -> None:
        if slot.call is not None:
            slot.call.cancel()
        elif slot.lease.channel.problem is not None and not slot.retiring:
            # No call will fail to say so, and a closed client never gets to another step.
            assert slot.lease.error is not None
            self._crashed(slot.lease.error)
        elif slot in self._idle[slot.shape]:
            self._idle[slot.shape].remove(slot)
            self._give_back(slot, healthy=False)

    def _recycle(self, slot: Slot, healthy: bool) -> None:
        if healthy and not slot.must_go:
            self._idle[slot.shape].append(slot)
        elif healthy and slot.lease.error is None:
            self._start(self._keep_unless_still_wanted(slot))
        else:
            self._give_back(slot, healthy=False)

    async def _keep_unless_still_wanted(self, slot: Slot) -> None:
        """Whoever asked during the trial may have been served since, and a set-up can be slow."""
        self._watch(slot)
        await asyncio.sleep(0)  # Once it listens, any news comes before the answer to this.
        with suppress(GangError):
            await slot.lease.channel.ask("watch", id=slot.lease.id)
        if slot.must_go:
            self._give_back(slot, healthy=True)
        else:
            self._idle[slot.shape].append(slot)

    async def _drain(self, slot: Slot, call: asyncio.Task[Any], patience: float | None) -> None:
        await asyncio.wait([call], timeout=patience)
        if call.done():
            self._recycle(slot, not call.cancelled() and call.exception() is None)
        else:
            call.cancel()
            if slot.actor is not None:
                slot.actor.abandon()
            self._give_back(slot, healthy=False)

    def _give_back(self, slot: Slot, healthy: bool) -> None:
        if slot.must_go and slot.lease.error is None:
            # Or else our own requests, which are older, would get the workers straight back.
            self.placement.withdraw(slot.shape)
        slot.retiring = True
        self._start(self._retire(slot, healthy))

    async def _retire(self, slot: Slot, healthy: bool) -> None:
        try:
            if slot.actor is not None and slot.actor.error is None and slot.lease.error is None:
                self._pass_on(await slot.actor.call("close"))
                await slot.actor.close()
        except GangError:
            healthy = False
        finally:
            if slot.actor is not None:
                slot.actor.abandon()
            self._slots.remove(slot)
            await self.placement.release(slot.shape, slot.gang, aborted=not healthy)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._background.discard(task)
            self._changed()

        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(done)


class _StorageError(Exception):
    """A checkpoint could not be written, for the reason in its cause."""
