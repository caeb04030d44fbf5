"""Private names of adaptive clusters, and of the scheduler's part in them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Scheduler, SpecCluster
from distributed.scheduler import WorkerState

from dask_gang._dask.patches import Feature, Name, handling, is_available, patched, patched_handler


class Jobs:
    """Knows which workers an adaptive cluster can only close together, as those of a batch job.

    A ``SpecCluster`` in the scheduler's process, such as dask-jobqueue's, has that in its specs.
    Any other cluster can only say it with the ``worker_key`` of ``adapt``.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._available = is_available(Feature.ADAPTIVE)
        #: The ``worker_key`` of the call of ``workers_to_close`` that is under way.
        self._key: Callable[[WorkerState], Hashable] | None = None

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

        ``on_surplus`` gets each worker that may go because of what the cluster is told.
        """
        scheduler = self._scheduler

        def target(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
            own, ours = original(*args, **kwargs), demand()
            wanted = self._in_whole_jobs(max(own, ours)) if ours else own
            return max(wanted, self._while_arriving(needed()))

        def choose(original: Callable[..., list[str]], *args: Any, **options: Any) -> list[str]:
            key = options.get("key")
            self._key = pickle.loads(key) if isinstance(key, bytes) else key
            try:
                return original(*args, **options)
            finally:
                self._key = None

        def answer(**options: Any) -> list[str]:
            workers = scheduler.workers_to_close(**options)
            for address in self.with_siblings([scheduler.aliases.get(w, w) for w in workers]):
                on_surplus(address)
            return workers

        if not self._available:
            yield
            return
        with (
            patched_handler(Feature.ADAPTIVE, Name.ADAPTIVE_TARGET, target, scheduler),
            patched(Feature.ADAPTIVE, {Name.WORKERS_TO_CLOSE: choose}, on=scheduler),
            handling(scheduler.handlers, "workers_to_close", answer),
        ):
            yield

    def _in_whole_jobs(self, workers: int) -> int:
        """With a target of half a job, the cluster would cancel that job while it is queued."""
        cluster = self._cluster()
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
        return len(self._cluster().plan) if is_incomplete else 0

    def _jobs_of(self, addresses: Collection[str]) -> list[set[str]]:
        """The names of all workers of each job that has one of these workers."""
        if not addresses or (cluster := self._cluster()) is None:
            return []
        workers = self._scheduler.workers
        names = {workers[address].name for address in addresses if address in workers}
        specs = list(cluster.worker_spec.items())
        jobs = ({f"{name}{suffix}" for suffix in spec.get("group", ())} for name, spec in specs)
        return [job for job in jobs if not job.isdisjoint(names)]

    def _cluster(self) -> Any:
        while True:
            with suppress(RuntimeError):  # Another thread may make a cluster meanwhile.
                clusters = list(SpecCluster._instances)
                break
        return next((c for c in clusters if getattr(c, "scheduler", None) is self._scheduler), None)
