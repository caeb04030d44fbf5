"""Protects workers whose environment is unlike the client's, and imports on other threads.

A task that a worker cannot load fails without ending that worker (`_dask.shielding`). A module may
set a signal handler while a host's thread imports it (`_runtime.signals`).
"""

from __future__ import annotations

import threading

from distributed import Scheduler
from distributed.scheduler import TaskState

from dask_gang._channel.scheduler import Hub, Service
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.shielding import shielding
from dask_gang._runtime import shield, signals


class ShieldService(Service):
    """Shields every task on a worker that may lack this package, since any task may import it."""

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        hub.teardown.enter_context(shielding(self._advise, on=self.scheduler))

    def _advise(self, scheduler: Scheduler, task: TaskState, address: str) -> str | None:
        advice = shield.advice_for(scheduler, address, address in self.hub.workers)
        return advice and self.hub.unfit.get(address, advice)


class SignalService(WorkerService):
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        if agent.in_child:
            agent.teardown.enter_context(signals.forwarding(None))
        elif threading.current_thread() is threading.main_thread():
            agent.teardown.enter_context(signals.forwarding(agent.loop))
