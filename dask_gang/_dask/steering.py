"""Private names of ``distributed.Scheduler`` for deciding where tasks run, and failing them.

A worker is *fenced* while an exclusive gang keeps other tasks off it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from distributed import Scheduler, shuffle
from distributed.core import error_message
from distributed.metrics import monotonic
from distributed.scheduler import TaskState, WorkerState

from dask_gang._dask.patches import Feature, Name, Wrapper, patched

#: Where Dask's shuffle keeps the restrictions that it puts back when it has to start again.
_BEFORE_SHUFFLE = "shuffle_original_restrictions"
_UNFINISHED = ("waiting", "no-worker", "queued", "processing")


class Restrictions(NamedTuple):
    workers: set[str] | None
    hosts: set[str] | None
    loose: bool


def restrictions_of(task: TaskState) -> Restrictions:
    return Restrictions(task.worker_restrictions, task.host_restrictions, task.loose_restrictions)


def restrict(task: TaskState, restrictions: Restrictions) -> None:
    task.worker_restrictions, task.host_restrictions, task.loose_restrictions = restrictions


def unrestrict(task: TaskState, given: Restrictions, asked: Restrictions) -> bool:
    """Undo `restrict`. False if somebody else has restricted the task since."""
    if _BEFORE_SHUFFLE in (task.annotations or ()):
        assert task.annotations is not None
        task.annotations[_BEFORE_SHUFFLE] = asked.workers
    elif task.worker_restrictions == given.workers:
        restrict(task, asked)
        return True
    return False


def is_unfinished(task: TaskState) -> bool:
    return task.state in _UNFINISHED


def without_worker(scheduler: Scheduler) -> int:
    return len(scheduler.unrunnable) + len(scheduler.queued)


def running(scheduler: Scheduler) -> Iterator[str]:
    return (worker.address for worker in scheduler.running)


def unplaced(scheduler: Scheduler) -> Collection[TaskState]:
    """The tasks that are ready to run, and for which Dask has found no worker."""
    return scheduler.unrunnable.keys()


def unplaced_for(scheduler: Scheduler, task: TaskState) -> float:
    """For how many seconds the task has been among the `unplaced`."""
    return float(monotonic() - scheduler.unrunnable[task])


def holding_threads(worker: WorkerState) -> dict[TaskState, float] | None:
    """The tasks on a worker's threads, with their ages in seconds, or None if no task waits.

    This is as of the worker's last heartbeat. A cancelled task that still runs is not included.
    """
    if not worker.metrics.get("task_counts", {}).get("ready"):
        return None
    return {task: age for task, age in worker.executing.items() if task not in worker.long_running}


def queued(scheduler: Scheduler) -> Iterable[TaskState]:
    return scheduler.queued


def eligible(scheduler: Scheduler, task: TaskState) -> set[str]:
    """The workers that could run the task now, if there were no fences."""
    valid = None if task.loose_restrictions else scheduler.valid_workers(task)
    return {worker.address for worker in (scheduler.running if valid is None else valid)}


def is_shuffle_output(task: TaskState) -> bool:
    """Whether a shuffle has pinned the task to the worker that has received its partition."""
    return _BEFORE_SHUFFLE in (task.annotations or ())


def processing(scheduler: Scheduler) -> Iterator[TaskState]:
    return (task for worker in scheduler.workers.values() for task in worker.processing)


def is_subtask(task: TaskState) -> bool:
    """Whether some task has submitted this one or has a future of it. Dask does not say which.

    A worker's client is known by its name. But a worker in a client's process uses that client, and
    then only the priority tells: Dask numbers graphs in integers, and a task's graph with a
    fraction.
    """
    is_nested = task.priority is not None and isinstance(task.priority[1], float)
    clients = task.who_wants or ()
    return any(is_nested or one.client_key.startswith("Client-worker-") for one in clients)


def _stimulus() -> str:
    return f"gang-{time.time()}"


def fail(scheduler: Scheduler, task: TaskState, error: Exception) -> None:
    """Fail an unfinished task and its dependents, and cancel it on its worker."""
    if not is_unfinished(task) or scheduler.tasks.get(task.key) is not task:
        return
    stimulus = _stimulus()
    details: dict[str, Any] = dict(error_message(error))
    del details["status"]
    if task.state == "waiting":
        # Dask fails a waiting task by way of "released", and then reads the error from the task.
        for name, value in details.items():
            setattr(task, name, value)
        task.exception_blame = task
        scheduler.transitions({task.key: "erred"}, stimulus)
        return
    if task.processing_on is not None:
        cancel = {"op": "free-keys", "keys": [task.key], "stimulus_id": stimulus}
        details["worker"] = task.processing_on.address
        scheduler.worker_send(task.processing_on.address, cancel)
    follow_up = scheduler.transition(task.key, "erred", stimulus, cause=task.key, **details)
    scheduler.transitions(follow_up, stimulus)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)


def reconsider(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Look again for a worker for those of the tasks that have none."""
    idle = [task for task in tasks if task.state in ("no-worker", "queued")]
    idle.sort(key=lambda task: task.priority or (), reverse=True)
    # Releasing a queued task makes Dask decide again between its queue and a worker.
    scheduler.transitions(
        {task.key: "processing" if task.state == "no-worker" else "released" for task in idle},
        _stimulus(),
    )


def refresh(scheduler: Scheduler, addresses: Iterable[str]) -> None:
    """Act on a change in which workers are fenced."""
    for address in addresses:
        if (worker := scheduler.workers.get(address)) is not None:
            scheduler.check_idle_saturated(worker)
    reconsider(scheduler, scheduler.unrunnable)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=_stimulus())


@contextmanager
def fencing(
    scheduler: Scheduler,
    is_fenced: Callable[[str], bool],
    barred: Callable[[TaskState], Collection[str]],
    is_admitted: Callable[[TaskState], bool],
) -> Iterator[None]:
    """Keep each task off the workers that ``barred`` names for it.

    A fenced worker never counts as idle, so it neither steals nor gets tasks from the queue. A task
    that ``is_admitted`` to one therefore has to bypass the queue.
    """

    def check_idle(original: Callable[..., None], ws: WorkerState, *args: Any, **kw: Any) -> None:
        original(ws, *args, **kw)
        if is_fenced(ws.address):
            scheduler.idle.pop(ws.address, None)
            scheduler.idle_task_count.discard(ws)

    def decide(original: Callable[..., WorkerState | None], task: TaskState) -> WorkerState | None:
        # For this one decision, the barred workers look paused.
        running = scheduler.running
        scheduler.running = running - {scheduler.workers.get(address) for address in barred(task)}
        try:
            return original(task)
        finally:
            scheduler.running = running

    def decide_root(original: Callable[..., Any], task: TaskState) -> Any:
        worker = original(task)
        if worker is not None and worker.address in barred(task):
            return scheduler.decide_worker_non_rootish(task)
        return worker

    def is_rootish(original: Callable[..., bool], task: TaskState) -> bool:
        return original(task) and not is_admitted(task)

    def time_out(original: Callable[..., Any], now: float, *args: Any, **kwargs: Any) -> Any:
        # Dask's `no-workers-timeout` is for tasks that no worker suits, so the clock starts anew
        # for one that merely waits for a gang. That is done well before it runs out, to leave
        # time for a member to restart. Dask keeps the tasks in the order of their clocks.
        clocks, limit = scheduler.unrunnable, now - (scheduler.no_workers_timeout or 0) / 10
        for task in list(itertools.takewhile(lambda task: clocks[task] < limit, clocks)):
            if eligible(scheduler, task):
                del clocks[task]
                clocks[task] = monotonic()
        return original(now, *args, **kwargs)

    def share_outputs(original: Callable[..., Any], spec: Any) -> Any:
        # A shuffle shares its outputs among the workers that its barrier task may run on.
        barrier = scheduler.tasks[shuffle._core.barrier_key(spec.id)]
        asked, closed = barrier.worker_restrictions, barred(barrier)
        allowed = {address for address in asked or scheduler.workers if address not in closed}
        barrier.worker_restrictions = allowed or asked
        try:
            return original(spec)
        finally:
            barrier.worker_restrictions = asked

    wrappers: dict[Name, Wrapper] = {
        Name.CHECK_IDLE: check_idle,
        Name.DECIDE: decide,
        Name.DECIDE_ROOT: decide_root,
        Name.IS_ROOTISH: is_rootish,
        Name.TIME_OUT_TASKS: time_out,
    }
    shuffles = scheduler.plugins.get("shuffle")
    shuffling = {} if shuffles is None else {Name.SHUFFLE_OUTPUTS: share_outputs}
    with (
        patched(Feature.EXCLUSIVE, wrappers, on=scheduler),
        patched(Feature.EXCLUSIVE, shuffling, on=shuffles),
    ):
        yield
