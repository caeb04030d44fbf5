"""Finds the workers that a request has named, also after they have left and come back."""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import suppress

from dask_gang._channel.scheduler import Hub
from dask_gang._gangs.scheduler import candidates
from dask_gang._spec import GangSpec, named_workers
from dask_gang._text import listing

_REMEMBERED = 100_000


def waits_for_return(spec: GangSpec) -> bool:
    """Whether a request waits for the workers that it named to come back.

    An address may never be used again, so a wait for addresses needs a ``timeout``.
    """
    by_address = all(":" in str(worker) for worker in named_workers(spec))
    return not (spec["fail_fast"] or spec["timeout"] == 0 or (by_address and not spec["timeout"]))


class WorkerNames:
    def __init__(self, hub: Hub, leaving: Container[str]) -> None:
        self._hub, self._leaving = hub, leaving
        #: The name of each worker, by its address without the scheme. Entries outlast their
        #: workers.
        self._names: dict[str, str | int] = {}

    def note(self, address: str) -> None:
        worker = self._hub.scheduler.workers.get(address)
        if worker is not None and isinstance(worker.name, str | int):
            self._names[address.rpartition("://")[2]] = worker.name
            if len(self._names) > _REMEMBERED:
                del self._names[next(iter(self._names))]

    def addresses(self, workers: Sequence[str | int]) -> list[str]:
        """The present addresses of those of ``workers`` that are in the cluster."""
        return list(dict.fromkeys(self._find(workers).values()))

    def shortfall(self, workers: Sequence[str | int], count: int) -> str:
        """Say which workers have to come back for ``count`` of them to be present, or return ""."""
        found = self._find(workers)
        if (short := count - len(set(found.values()))) <= 0:
            return ""
        gone = [repr(worker) for worker in workers if worker not in found]
        which = "worker" if len(gone) == 1 else f"{short} of the workers"
        return f"needs {which} {listing(gone)} to come back"

    def _find(self, workers: Sequence[str | int]) -> dict[str | int, str]:
        """The address of each worker that is present. One that came back is found by its name."""
        scheduler, found = self._hub.scheduler, {}
        present = set(candidates.present(scheduler, self._leaving))
        for worker in workers:
            for spelling in (worker, self._names.get(str(worker).rpartition("://")[2], worker)):
                with suppress(ValueError):
                    (address,) = candidates.resolve(scheduler, [spelling])
                    if address in present and address in self._hub.workers:
                        found[worker] = address
                        break
        return found
