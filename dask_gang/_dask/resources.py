"""Private names of Dask for keeping tasks off the resources that gangs use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.scheduler import TaskState, WorkerState

from dask_gang._dask.patches import Feature, Name, SharedPatches, patched


class Task(Protocol):
    """What the scheduler's and the worker's records of a task have in common."""

    @property
    def key(self) -> Key: ...

    @property
    def annotations(self) -> Mapping[str, Any] | None: ...

    @property
    def resource_restrictions(self) -> Mapping[str, float] | None: ...


# On the scheduler


def preferring(
    scheduler: Scheduler, has_room: Callable[[TaskState, str], bool]
) -> AbstractContextManager[None]:
    """Prefer workers with room for a task's resources. If none has any, the task waits on one.

    A task that waited on the scheduler would count against Dask's ``no-workers-timeout``.
    """

    def valid_workers(original: Callable[..., Any], task: TaskState) -> set[WorkerState] | None:
        valid: set[WorkerState] | None = original(task)
        if valid and task.resource_restrictions:
            return {worker for worker in valid if has_room(task, worker.address)} or valid
        return valid

    return patched(Feature.SHARES, {Name.VALID_WORKERS: valid_workers}, on=scheduler)


def assigned(scheduler: Scheduler, address: str) -> Mapping[str, float]:
    """The resources of all tasks that a worker has been given, running or not."""
    return scheduler.workers[address].used_resources


def move_if_possible(scheduler: Scheduler, key: Key, address: str) -> None:
    """Take a task that has not started away from a worker that is no longer among its best."""
    task = scheduler.tasks.get(key)
    if task is not None and (worker := task.processing_on) and worker.address == address:
        valid = scheduler.valid_workers(task)
        # An exclusive gang may bar the task from the better workers, and then it would come back.
        if valid and worker not in valid and scheduler.decide_worker_non_rootish(task) in valid:
            scheduler._reschedule(key, address, stimulus_id=f"gang-{time.time()}")


# On a worker

#: For each worker with gangs, a function that says whether a task may take these amounts now.
_GUARDS: WeakKeyDictionary[Worker, Callable[[Task, Mapping[str, float]], bool]]
_GUARDS = WeakKeyDictionary()
#: What each parked task has lent to other tasks, and is going to need again.
LENT: WeakKeyDictionary[Any, Mapping[str, float]] = WeakKeyDictionary()


def _next_task(original: Callable[..., Any], state: Any) -> Any:
    """Dask's choice of the next task, made while the tasks that the guard refuses are hidden.

    Dask looks only at the first task with resources, so a refused one would block the others.
    """
    guard = next((guard for worker, guard in list(_GUARDS.items()) if worker.state is state), None)
    aside = []
    while guard is not None and state.constrained:
        task = state.constrained.peek()
        if guard(task, task.resource_restrictions):
            break
        aside.append(state.constrained.pop())
    try:
        return original(state)
    finally:
        for task in aside:
            state.constrained.add(task)


_GUARDING = SharedPatches(lambda: patched(Feature.SHARES, {Name.NEXT_TASK: _next_task}))


def set_guard(worker: Worker, guard: Callable[[Task, Mapping[str, float]], bool] | None) -> None:
    if guard is None:
        if _GUARDS.pop(worker, None) is not None:
            _GUARDING.__exit__()
    elif worker not in _GUARDS:
        _GUARDS[worker] = guard
        _GUARDING.__enter__()


def may_take(worker: Worker, task: Task, amounts: Mapping[str, float]) -> bool:
    guard = _GUARDS.get(worker)
    return guard is None or guard(task, amounts)


def declared(worker: Worker) -> Mapping[str, float]:
    return worker.state.total_resources


def running(worker: Worker, *, with_lent: bool) -> list[tuple[Task, Mapping[str, float]]]:
    """The tasks that have resources at this moment, cancelled ones included, and their amounts."""
    return [
        (task, amounts)
        for task in worker.state.all_running_tasks
        if (amounts := task.resource_restrictions or (LENT.get(task) if with_lent else None))
    ]


def may_wait_for_others(worker: Worker) -> bool:
    """Whether a task that has resources, or has lent them, has seceded or is parked."""
    state = worker.state
    lends = any(task in LENT for task in state.all_running_tasks)
    return lends or any(task.resource_restrictions for task in state.long_running)


def ready(worker: Worker) -> Iterable[Task]:
    """The tasks with resources that wait for nothing else."""
    return worker.state.constrained
