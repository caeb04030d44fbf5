"""The arguments of a pool, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dask_gang import _arguments
from dask_gang._hosting.call import Call
from dask_gang._runtime import settings
from dask_gang._spec import check_spec, code_digest, variables

#: Each actor has a thread or a process, so more than this on one worker is a mistake.
_MOST_PER_WORKER = 1024


@dataclass(frozen=True)
class Options:
    name: str
    constructor: Call
    size: int | None
    buffer: int
    retries: int
    per_worker: int
    workers: tuple[str | int, ...] | None
    resources: Mapping[str, float]
    concurrency: int
    timeout: float | None
    #: None means the isolation of the pool's gang.
    isolation: str | None
    env: Mapping[str, str]
    #: The digest of the snapshot of ``working_dir``.
    code: str | None
    close_actors: bool
    gang: str | None
    # These settings are read on the caller's thread, so that its ``dask.config.set`` applies.
    worker_timeout: float | None = field(default_factory=settings.POOL_WORKER_TIMEOUT.get)
    adaptive_timeout: float | None = field(default_factory=settings.POOL_ADAPTIVE_TIMEOUT.get)


def check_options(name: str, constructor: Call, gang: str | None, **given: object) -> Options:
    def count(argument: str, minimum: int = 1) -> int:
        return _arguments.whole_number(given[argument], argument, minimum=minimum)

    if count("per_worker") > _MOST_PER_WORKER:
        raise ValueError(f"per_worker may be at most {_MOST_PER_WORKER}")
    close_actors = _arguments.flag(given["close_actors"], "close_actors")
    if (timeout := _arguments.duration(given["timeout"], "timeout")) == 0:
        raise ValueError("timeout must be above zero")
    # Only the scheduler knows a gang's isolation. For a pool that inherits it, the checks here
    # assume processes, and the scheduler repeats them.
    inherits = given["isolation"] is None and gang is not None and given["working_dir"] is None
    surroundings = {option: given[option] for option in ("isolation", "env", "working_dir")}
    spec = check_spec({**surroundings, "isolation": "process"} if inherits else surroundings)
    if timeout is not None and spec["isolation"] == "thread":
        raise ValueError('timeout needs isolation="process": a thread cannot be killed')
    return Options(
        name,
        constructor,
        size=None if given["size"] is None else count("size"),
        buffer=count("buffer"),
        retries=count("retries", minimum=0),
        per_worker=count("per_worker"),
        workers=None if given["workers"] is None else _arguments.workers(given["workers"], "size"),
        resources=_arguments.resource_amounts(given["resources"]),
        concurrency=count("concurrency"),
        timeout=timeout,
        isolation=None if inherits else spec["isolation"],
        env=variables(spec),
        code=code_digest(spec),
        close_actors=close_actors,
        gang=gang,
    )
