"""Private names of ``distributed.Scheduler`` for emptying and restarting one worker."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from distributed import Scheduler
from distributed.core import Status


class UniqueData(NamedTuple):
    """The results that only one worker holds."""

    results: int
    nbytes: int
    #: How many of them cannot be computed again: scattered data and Dask actors.
    irreplaceable: int


def unique_data(scheduler: Scheduler, address: str) -> UniqueData:
    worker = scheduler.workers.get(address)
    tasks = [task for task in (worker.has_what if worker else ()) if len(task.who_has or ()) == 1]
    return UniqueData(
        len(tasks),
        sum(task.get_nbytes() for task in tasks),
        sum(task.run_spec is None or task.actor for task in tasks),
    )


async def copy_away(scheduler: Scheduler, address: str) -> None:
    """Give the worker no more tasks, and copy what only it holds to the others."""
    await scheduler.retire_workers([address], close_workers=False, remove=False)


async def call_off(scheduler: Scheduler, address: str) -> None:
    """Undo `copy_away`. The worker confirms its new status to the scheduler."""
    worker = scheduler.workers.get(address)
    if worker is not None and worker.status == Status.closing_gracefully:
        stimulus = f"gang-call-off-{time.time()}"
        message = {"op": "worker-status-change", "status": "running", "stimulus_id": stimulus}
        scheduler.worker_send(address, message)
        await _briefly_while(lambda: worker.status == Status.closing_gracefully)


async def restart(scheduler: Scheduler, address: str) -> None:
    """Have the nanny kill the worker, and wait a while for its successor to be running."""
    stimulus = f"gang-stuck-rank-{time.time()}"
    await scheduler.restart_workers([address], on_error="return", stimulus_id=stimulus)
    await _briefly_while(lambda: any(w.status == Status.init for w in scheduler.workers.values()))


async def _briefly_while(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 5
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
