"""Keeps a worker's other tasks off the resources that its gangs use."""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping

from dask.typing import Key

from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import parking, resources
from dask_gang._dask.patches import handling
from dask_gang._dask.resources import Task
from dask_gang._gangs.withholding import SLACK, WITHHOLD, HeldBack, TasksInTheWay, Withheld, gang_of

#: The seconds between two checks of the tasks: while a gang waits for some to end, and otherwise.
_SOON, _LATER = 0.02, 0.5
_MOST_KEYS = 1000


class WithholdingService(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._withheld: dict[str, Mapping[str, float]] = {}
        #: For each gang that still waits for running tasks, the keys that the scheduler was last
        #: sent.
        self._unclear: dict[str, list[Key] | None] = {}
        self._held_back = False
        self._timer: asyncio.TimerHandle | None = None
        agent.teardown.callback(self._stop)
        agent.teardown.enter_context(handling(self.worker.stream_handlers, WITHHOLD, self._set))

    def _set(self, gang: str, amounts: Mapping[str, float] | None) -> None:
        if amounts is None:
            self._withheld.pop(gang, None)
            self._unclear.pop(gang, None)
        else:
            self._withheld[gang], self._unclear[gang] = amounts, None
        resources.set_guard(self.worker, self._may_take if self._withheld else None)
        parking.start_tasks(self.worker)
        self._report()

    def _stop(self) -> None:
        self._set_timer(None)
        if self._withheld:
            resources.set_guard(self.worker, None)
            parking.start_tasks(self.worker)

    def _set_timer(self, delay: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if delay is None else self.agent.loop.call_later(delay, self._report)

    def _report(self) -> None:
        earlier: dict[str, Mapping[str, float]] = {}
        for gang, amounts in self._withheld.items():
            earlier[gang] = amounts
            if gang in self._unclear:
                # A parked task's resources count too, or it could not resume while the gang lasts.
                running = resources.running(self.worker, with_lent=True)
                short = {name for name in amounts if not self._fits(name, earlier, running)}
                keys = [task.key for task, has in running if short.intersection(has)]
                if keys != self._unclear[gang]:
                    self._unclear[gang] = keys
                    self.agent.stream.send(TasksInTheWay(gang, keys))
                if not keys:
                    del self._unclear[gang]
        ready = itertools.islice(resources.ready(self.worker), _MOST_KEYS)
        keys = [t.key for t in ready if not self._may_take(t, t.resource_restrictions or {})]
        if keys or self._held_back:
            self._held_back = bool(keys)
            self.agent.stream.send(HeldBack(keys))
        self._set_timer(_SOON if self._unclear else _LATER if self._withheld else None)

    def _may_take(self, task: Task, amounts: Mapping[str, float]) -> bool:
        """Whether a task may take these amounts. Dask itself checks resources that no gang uses."""
        running = [*resources.running(self.worker, with_lent=False), (task, amounts)]
        withheld = self._withheld
        if self._unclear and resources.may_wait_for_others(self.worker):
            # The gang waits for a task that may in turn wait for this one.
            withheld = {id: uses for id, uses in withheld.items() if id not in self._unclear}
        return all(
            self._fits(name, withheld, running)
            for name in amounts
            if any(name in uses for uses in withheld.values())
        )

    def _fits(
        self, name: str, withheld: Withheld, running: list[tuple[Task, Mapping[str, float]]]
    ) -> bool:
        """Whether the gangs and tasks together need no more of a resource than the worker has.

        A gang's own tasks count against its share first, and only beyond that against the rest.
        """
        taken: defaultdict[object, float] = defaultdict(float)
        for task, amounts in running:
            taken[gang_of(task)] += amounts.get(name, 0)
        for id, amounts in withheld.items():
            taken[id] = max(taken[id], amounts.get(name, 0))
        return sum(taken.values()) <= resources.declared(self.worker).get(name, 0) + SLACK
