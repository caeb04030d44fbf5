"""Private names of adaptive clusters, and of the scheduler's part in them.

A *job* here is a batch job of the cluster, such as one of SLURM's, which may have several workers.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler, SpecCluster
from distributed.core import Status
from distributed.scheduler import WorkerState

from dask_gang._dask.patches import Feature, Name, handling, is_available, patched, patched_handler


class BatchJobs:
    """Knows which workers an adaptive cluster can only close together, as those of a batch job.

    A ``SpecCluster`` in the scheduler's process, such as dask-jobqueue's, has the groups in its
    specs. Any other cluster can only tell them through the ``worker_key`` of ``adapt``.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._available = is_available(Feature.ADAPTIVE)
        #: The ``worker_key`` of the call of ``workers_to_close`` that is under way.
        self._key: Callable[[WorkerState], Hashable] | None = None
        #: The names that ``workers_to_close`` has returned, for as long as their workers are
        #: present.
        self._named: set[Hashable] = set()
        #: The name of each worker, which Dask has forgotten when it tells of its removal.
        self._names = {address: worker.name for address, worker in scheduler.workers.items()}
        #: For each job of the cluster, the names of its workers that have ended. Every
        #: reference to a job is weak: dask-jobqueue fails to close while an old one is alive.
        self._lost = WeakKeyDictionary[object, set[str]]()

    def worker_added(self, address: str) -> None:
        self._names[address] = self._scheduler.workers[address].name

    def worker_removed(self, address: str) -> None:
        """Have a job replaced once its workers are gone, as Dask does for a job of one worker."""
        lost, cluster = self._names.pop(address, None), _cluster_of(self._scheduler)
        self._named.discard(lost)
        if not self._available or not _is_running(cluster):
            return
        for name, spec in list(cluster.worker_spec.items()):
            if lost in _members(name, spec):
                job = cluster.workers.get(name)  # None while the job is starting.
                known = None if job is None else ref(job)
                delay = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
                asyncio.get_running_loop().call_later(
                    delay, self._close_if_ended, name, known, lost
                )

    def with_siblings(self, addresses: Collection[str]) -> set[str]:
        """These workers, and those that cannot be closed without them."""
        workers, found = self._scheduler.workers, set(addresses)
        if not found or not self._available:
            return found
        if (key := self._key) is not None:
            keys = {key(workers[address]) for address in found if address in workers}
            found.update(address for address, worker in workers.items() if key(worker) in keys)
        aliases = self._scheduler.aliases
        for job in self._jobs_of(found):
            found.update(aliases[name] for name in job if name in aliases)
        return found

    @contextmanager
    def adapting(
        self,
        demand: Callable[[], int],
        needed: Callable[[], Collection[str]],
        on_surplus: Callable[[str], None],
    ) -> Iterator[None]:
        """Make an adaptive cluster aim for ``demand()`` workers or more, and keep the ``needed()``.

        ``on_surplus`` gets each worker that the cluster may close after asking
        ``workers_to_close``.
        """
        scheduler = self._scheduler

        def target(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
            own, ours = original(*args, **kwargs), demand()
            wanted = self._in_whole_jobs(max(own, ours + self._missing())) if ours else own
            return max(wanted, self._while_arriving(needed()))

        def choose(original: Callable[..., list[str]], *args: Any, **options: Any) -> list[str]:
            key = options.get("key")
            self._key = pickle.loads(key) if isinstance(key, bytes) else key
            try:
                workers = original(*args, **options)
            finally:
                self._key = None
            if options.get("attribute") == "name":
                self._named.update(workers)
            return workers

        def answer(**options: Any) -> list[str]:
            workers = scheduler.workers_to_close(**options)
            for address in self.with_siblings([scheduler.aliases.get(w, w) for w in workers]):
                on_surplus(address)
            return workers

        async def retire(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            """Leave out of a retirement the workers that have become needed since they were chosen.

            Dask Gateway calls its server between choosing workers and retiring them. It stops only
            the workers that have then left, so a needed one can stay.
            """
            if names := options.get("names"):
                kept = self.with_siblings(needed())
                stays = {name for name in self._named if scheduler.aliases.get(name) in kept}
                options["names"] = [name for name in names if name not in stays]
            return await original(*args, **options)

        if not self._available:
            yield
            return
        with (
            patched_handler(Feature.ADAPTIVE, Name.ADAPTIVE_TARGET, target, scheduler),
            patched(Feature.ADAPTIVE, {Name.WORKERS_TO_CLOSE: choose}, on=scheduler),
            # Wrap only the method. A cluster that calls the handler closes the workers regardless.
            patched(Feature.PLANNED_ENDS, {Name.RETIRE_WORKERS: retire}, on=scheduler),
            handling(scheduler.handlers, "workers_to_close", answer),
        ):
            yield

    def _in_whole_jobs(self, workers: int) -> int:
        """Round a target up to whole jobs, or the cluster would cancel a job that is queued."""
        cluster = _cluster_of(self._scheduler)
        spec = (cluster is not None and cluster.new_spec) or {}
        size = len(spec.get("group", ())) or 1
        return -(-workers // size) * size

    def _while_arriving(self, needed: Collection[str]) -> int:
        """The size of the cluster if a needed worker's sibling has yet to arrive, or else 0.

        To shrink, the cluster first cancels workers that have not arrived, without asking the
        scheduler, and with them their whole jobs.
        """
        arrived = self._scheduler.aliases.keys()
        is_incomplete = any(not job <= arrived for job in self._jobs_of(needed))
        return len(_cluster_of(self._scheduler).plan) if is_incomplete else 0

    def _jobs_of(self, addresses: Collection[str]) -> list[set[str]]:
        """The names of all workers of each job that has one of these workers."""
        if not addresses or (cluster := _cluster_of(self._scheduler)) is None:
            return []
        workers = self._scheduler.workers
        names = {workers[address].name for address in addresses if address in workers}
        specs = list(cluster.worker_spec.items())
        jobs = (_members(name, spec) for name, spec in specs)
        return [job for job in jobs if not job.isdisjoint(names)]

    def _close_if_ended(self, name: str, known: ref[object] | None, lost: str) -> None:
        cluster, present = _cluster_of(self._scheduler), self._scheduler.aliases
        job = cluster.workers.get(name) if _is_running(cluster) else None
        if job is None or (known is not None and known() is not job) or lost in present:
            return
        if present.keys().isdisjoint(_members(name, cluster.worker_spec.get(name, {}))):
            cluster._futures.add(asyncio.ensure_future(_close(cluster.workers.pop(name))))
        else:
            self._lost.setdefault(job, set()).add(lost)

    def _missing(self) -> int:
        """How many workers have ended in jobs that go on. The cluster counts them as present."""
        cluster, present = _cluster_of(self._scheduler), self._scheduler.aliases
        jobs = cluster.workers.values() if self._lost and cluster is not None else ()
        return sum(len(self._lost.get(job, set()) - present.keys()) for job in jobs)


def scaled_away(scheduler: Scheduler, jobs: Collection[object]) -> list[str]:
    """The workers of these jobs, if a running ``SpecCluster`` is about to close them.

    After ``scale``, the cluster gives the jobs' names to ``retire_workers`` as if they were
    addresses, so Dask retires no worker.
    """
    if not jobs or not _is_running(cluster := _cluster_of(scheduler)):
        return []
    closing = (job for job in jobs if job in cluster.workers and job not in cluster.worker_spec)
    names = {name for job in closing for name in _members(job, cluster.new_spec or {}) or [job]}
    return [scheduler.aliases[name] for name in names if name in scheduler.aliases]


async def _close(job: Any) -> None:
    # dask-jobqueue's local runner kills even a process that has ended.
    with suppress(ProcessLookupError):
        await job.close()


def _members(job: object, spec: Mapping[str, Any]) -> set[str]:
    """The names of a job's workers, or none if it is a single worker."""
    return {f"{job}{suffix}" for suffix in spec.get("group", ())}


def _is_running(cluster: Any) -> bool:
    return cluster is not None and cluster.status == Status.running


def _cluster_of(scheduler: Scheduler) -> Any:
    while True:
        with suppress(RuntimeError):  # Another thread may make a cluster meanwhile.
            clusters = list(SpecCluster._instances)
            break
    return next((c for c in clusters if getattr(c, "scheduler", None) is scheduler), None)
