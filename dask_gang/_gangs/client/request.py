"""The arguments of ``reserve``, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dask_gang import _arguments
from dask_gang._arguments import shown
from dask_gang._data.parts import Parts, parts_of
from dask_gang._gangs.placement import STRATEGIES
from dask_gang._hosting.isolation import THREADS, Isolation

#: The size of a gang that has only a ``min_size``: more workers than any cluster has.
_EVERY_WORKER = 2**31


@dataclass(frozen=True)
class Request:
    size: int | None
    workers: tuple[str | int, ...] | None
    parts: Parts
    resources: Mapping[str, float]
    strategy: str
    exclusive: bool
    priority: float
    timeout: float | None
    fail_fast: bool
    name: str | None
    isolation: Isolation = THREADS
    min_size: int | None = None
    #: What ``workers`` was before a retry left the lost ones out.
    wanted: tuple[str | int, ...] = ()
    stall_timeout: float | None = None
    uses: Mapping[str, float] | None = None
    preemptible: bool = False
    #: None leaves it to the scheduler's setting.
    idle_timeout: float | None = None
    account: str | None = None


def check_request(
    size: object,
    workers: object,
    data: object,
    resources: object,
    strategy: object,
    exclusive: object,
    priority: object,
    timeout: object,
    fail_fast: object,
    name: object,
) -> Request:
    if isinstance(size, list | tuple | set | str):
        raise TypeError(f"size must be an integer. Did you mean reserve(workers={size!r})?")
    if size is not None:
        size = _arguments.whole_number(size, "size", minimum=1)
    if workers is not None:
        workers = _arguments.workers(workers, "reserve(size)")
        if size is not None and size > len(workers):
            raise ValueError(f"size is {size}, but workers has only {len(workers)} distinct ones")
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {shown(strategy)}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {shown(name)}")
    if name is not None and len(name) > _arguments.MAX_NAME_SIZE:
        raise ValueError(
            f"name may have {_arguments.MAX_NAME_SIZE:,} characters, not {len(name):,}"
        )
    for argument, flag in (("exclusive", exclusive), ("fail_fast", fail_fast)):
        if flag not in (True, False):
            raise TypeError(f"{argument} must be True or False, not {shown(flag)}")
    return Request(
        size,
        workers,
        Parts() if data is None else parts_of(data),
        _arguments.resource_amounts(resources),
        strategy,
        bool(exclusive),
        _arguments.finite_number(priority, "priority"),
        _arguments.duration(timeout, "timeout"),
        bool(fail_fast),
        name,
    )


def check_training(request: Request, min_size: object, stall_timeout: object) -> Request:
    if min_size is not None:
        min_size = _arguments.whole_number(min_size, "min_size", minimum=1)
        if request.size is not None and min_size > request.size:
            raise ValueError(f"min_size is {min_size}, but size is {request.size}")
        if request.workers is not None and min_size > (named := len(request.workers)):
            raise ValueError(f"min_size is {min_size}, but workers has only {named} distinct ones")
        if request.size is None and request.workers is None:
            request = replace(request, size=_EVERY_WORKER)
    if (stall_timeout := _arguments.duration(stall_timeout, "stall_timeout")) == 0:
        raise ValueError("stall_timeout must be above zero, or None for no limit")
    return replace(request, min_size=min_size, stall_timeout=stall_timeout)
