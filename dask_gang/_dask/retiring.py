"""Private names of ``distributed.Scheduler`` for emptying and restarting one worker."""

from __future__ import annotations

import time

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState


def _only_on(scheduler: Scheduler, address: str) -> list[TaskState]:
    worker = scheduler.workers.get(address)
    return [task for task in (worker.has_what if worker else ()) if len(task.who_has or ()) == 1]


def unique_keys(scheduler: Scheduler, address: str) -> int:
    """How many results only this worker holds."""
    return len(_only_on(scheduler, address))


def irreplaceable_keys(scheduler: Scheduler, address: str) -> int:
    """How many of those cannot be computed again: scattered data and Dask actors."""
    return sum(task.run_spec is None or task.actor for task in _only_on(scheduler, address))


async def copy_away(scheduler: Scheduler, address: str) -> None:
    """Give the worker no more tasks, and copy what only it holds to the others."""
    await scheduler.retire_workers([address], close_workers=False, remove=False)


def call_off(scheduler: Scheduler, address: str) -> None:
    """Undo `copy_away`. The worker confirms its new status to the scheduler."""
    if scheduler.workers[address].status == Status.closing_gracefully:
        stimulus = f"gang-call-off-{time.time()}"
        message = {"op": "worker-status-change", "status": "running", "stimulus_id": stimulus}
        scheduler.worker_send(address, message)


async def restart(scheduler: Scheduler, address: str) -> None:
    """Have the nanny kill the worker and start another."""
    nanny = scheduler.rpc(scheduler.workers[address].nanny)
    outcome = await nanny.restart(reason="gang-stuck-rank")
    if address in scheduler.workers and outcome != "OK":
        raise OSError(outcome if isinstance(outcome, str) else outcome["exception_text"])
