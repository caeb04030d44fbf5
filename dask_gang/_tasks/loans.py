"""A Dask task that parks gives up its slot for good, and lends its resources until it resumes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from distributed import Worker
from distributed.worker_state_machine import TaskState

from dask_gang._dask import parking
from dask_gang._dask.worker import free_slot
from dask_gang._runtime.loops import post


class Loans:
    """The resources that one worker's parked tasks have lent. Use it on the worker's loop."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.loop = asyncio.get_running_loop()
        #: The loans whose jobs want to resume, each with the function that resumes its job.
        self.due: dict[Loan, Callable[[], None]] = {}
        #: What each task has lent out. An undecorated task can have several loans at once.
        self.lent: dict[TaskState, dict[str, float]] = {}

    def repay(self) -> None:
        """Resume the jobs whose resources are free again."""
        for loan in list(self.due):
            amounts = None if loan.ended else self.lent.get(loan.task)
            if amounts is not None:
                if not parking.acquire_resources(self.worker, loan.task, amounts):
                    continue
                del self.lent[loan.task]
            self.due.pop(loan)()

    def task_ends(self, task: TaskState) -> None:
        """Offer the resources of ``task`` to jobs that want to resume, before any new task."""
        self.lent.pop(task, None)
        if self.due and parking.has_resources(task):
            parking.release_resources(self.worker, task)
            self.repay()


class Loan:
    """The slot and resources of one job's Dask task. The engine calls this under its lock."""

    def __init__(self, loans: Loans, task: TaskState) -> None:
        self.task = task
        self.ended = False
        self._loans = loans
        self._has_resources = parking.has_resources(task) or task in loans.lent
        self._seceded = False
        self._lent = False

    def lend(self, resources: bool) -> None:
        self._lent = resources and self._has_resources
        if self._lent or not self._seceded:
            self._seceded = True
            post(self._loans.loop, partial(self._lend, self._lent))

    def take_back(self, then: Callable[[], None]) -> bool:
        """Call ``then`` when the resources are back. If none were lent, return False instead."""
        lent, self._lent = self._lent, False
        if lent:
            post(self._loans.loop, partial(self._take_back, then))
        return lent

    def end(self) -> None:
        """Let a cancelled job unwind without its resources. Any thread may call it."""
        self.ended = True
        if self._has_resources:
            post(self._loans.loop, self._loans.repay)

    def _lend(self, resources: bool) -> None:
        worker = self._loans.worker
        resources = resources and not self.ended and parking.has_resources(self.task)
        if resources:
            self._loans.lent[self.task] = parking.release_resources(worker, self.task)
            self._loans.repay()
        free_slot(worker, self.task.key)
        if resources:
            parking.start_tasks(worker)

    def _take_back(self, then: Callable[[], None]) -> None:
        self._loans.due[self] = then
        self._loans.repay()
