"""Works out which workers a reservation may have, and refuses unknown workers and resources."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status

from dask_gang._errors import GangError
from dask_gang._spec import THREADS
from dask_gang._text import amounts, listing


def present(scheduler: Scheduler, leaving: Container[str] = ()) -> list[str]:
    """The workers that are neither closing nor ``leaving``."""
    closing = (Status.closing_gracefully, Status.closing, Status.closed)
    workers = scheduler.workers.items()
    return [address for address, w in workers if w.status not in closing and address not in leaving]


def offering(
    scheduler: Scheduler,
    addresses: Iterable[str],
    resources: Mapping[str, float],
    uses: Mapping[str, float] | None = None,
) -> list[str]:
    """Those of the workers that have the resources, and are large enough for a share."""
    threads = (uses or {}).get(THREADS, 0)
    needed = [*resources.items(), *declared(uses).items()]
    workers = (scheduler.workers[address] for address in addresses if address in scheduler.workers)
    return [
        worker.address
        for worker in workers
        if worker.nthreads >= threads
        and all(worker.resources.get(name, 0) >= amount for name, amount in needed)
    ]


def declared(uses: Mapping[str, float] | None) -> dict[str, float]:
    """The part of ``uses`` that counts against a worker's declared resources: all but threads."""
    return {name: amount for name, amount in (uses or {}).items() if name != THREADS}


def workers_for(
    scheduler: Scheduler, gangs: Iterable[tuple[int, Mapping[str, float] | None]]
) -> int:
    """How many workers like the present ones it takes for gangs of these sizes and shares."""
    sample = next(iter(scheduler.workers.values()), None)
    capacity = {} if sample is None else {**sample.resources, THREADS: sample.nthreads}
    total, largest = 0.0, 0
    for size, uses in gangs:
        parts = (amount / (capacity.get(name) or amount) for name, amount in (uses or {}).items())
        total += size / max(int(1 / max(parts, default=1)), 1)
        largest = max(largest, size)
    return max(math.ceil(round(total, 6)), largest)


def resolve(scheduler: Scheduler, workers: Sequence[str | int]) -> list[str]:
    """Turn addresses, with or without their scheme, and names into distinct addresses."""
    addresses = []
    spellings: dict[str, str] = {}
    for worker in workers:
        address = str(worker) if worker in scheduler.workers else scheduler.aliases.get(worker)
        if address is None and not spellings:
            spellings.update({known.partition("://")[2]: known for known in scheduler.workers})
            spellings.update({str(name): known for name, known in scheduler.aliases.items()})
        address = address or spellings.get(str(worker))
        if address is None:
            known = [f"{w.address} (name {w.name!r})" for w in scheduler.workers.values()]
            raise ValueError(
                f"there is no worker {worker!r}. The workers are: {listing(known, 20) or 'none'}"
            )
        addresses.append(address)
    return list(dict.fromkeys(addresses))


def check_resource_names(scheduler: Scheduler, resources: Mapping[str, float]) -> None:
    """Raise for a resource that no worker has, unless no worker has any: some may yet join."""
    if not resources:
        return
    shapes = {amounts(worker.resources) for worker in scheduler.workers.values()} - {""}
    known = {name for worker in scheduler.workers.values() for name in worker.resources}
    if known and (unknown := [repr(name) for name in resources if name not in known]):
        raise ValueError(
            f"no worker has the resource {listing(unknown)}. "
            f"The workers offer: {listing(sorted(shapes), 20)}"
        )


def holders(scheduler: Scheduler, key: Key) -> list[str]:
    task = scheduler.tasks.get(key)
    return [worker.address for worker in (task and task.who_has) or ()]


def lacking(scheduler: Scheduler, keys: Iterable[Key]) -> list[Key]:
    """The keys that have no value now. Raise if Dask is not going to compute one of them."""
    missing = []
    for key in keys:
        task = scheduler.tasks.get(key)
        if task is None or task.state == "released":
            raise GangError(f"the input {key!r} was lost, cancelled or released")
        if task.state == "erred":
            cause = (task.exception_blame or task).exception_text
            raise GangError(f"the input {key!r} failed" + (f" with {cause}" if cause else ""))
        if not task.who_has:
            missing.append(key)
    return missing


def count_partitions(scheduler: Scheduler, parts: Sequence[Sequence[Key]]) -> Counter[str]:
    return Counter(address for part in parts for key in part for address in holders(scheduler, key))
