"""Private names of ``distributed.Scheduler`` for retiring, emptying and restarting workers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, NamedTuple

from distributed import Scheduler
from distributed.core import Status

from dask_gang._dask.adaptive import scaled_away
from dask_gang._dask.patches import Feature, Name, patched_handler

#: Makes the context for the end of workers. Its arguments are their addresses, words for what
#: happens to them, and whether the end is certain, so that Dask cannot call it off.
PlannedEnd = Callable[[Collection[str], str, bool], AbstractAsyncContextManager[None]]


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


@contextmanager
def around_planned_ends(scheduler: Scheduler, around: PlannedEnd) -> Iterator[None]:
    """Have Dask retire or restart workers only within ``around``, whoever asks for that."""

    async def retire(
        original: Callable[..., Awaitable[Any]], workers: Any = None, **options: Any
    ) -> Any:
        names, given = set(map(str, options.get("names") or ())), set(workers or ())
        present = scheduler.workers.values()
        retired = [w.address for w in present if w.address in given or str(w.name) in names]
        closed = [] if retired else scaled_away(scheduler, given)
        # `Worker.close_gracefully` closes even if its data cannot be moved.
        closes_itself = str(options.get("stimulus_id")).startswith("worker-close-gracefully")
        async with around(retired or closed, "is being retired", bool(closed) or closes_itself):
            return await original(workers, **options)

    async def restart(
        original: Callable[..., Awaitable[Any]], workers: Any = None, **options: Any
    ) -> Any:
        # Without ``workers`` the whole cluster restarts, which has already ended every lease.
        async with around(scheduler.workers.keys() & set(workers or ()), "is restarting", False):
            return await original(workers, **options)

    with (
        patched_handler(Feature.PLANNED_ENDS, Name.RETIRE_WORKERS, retire, scheduler),
        patched_handler(Feature.PLANNED_ENDS, Name.RESTART_WORKERS, restart, scheduler),
    ):
        yield


async def retire(scheduler: Scheduler, address: str) -> None:
    """Retire and close a worker as a client would, through every wrapper of the handler."""
    await scheduler.handlers["retire_workers"](workers=[address], close_workers=True)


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
