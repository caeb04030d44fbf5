"""Gang scheduling, waiting tasks, actor pools and trials for Dask distributed.

Names load on first use, because every ``dask`` command imports this package to find
``dask gang``.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from dask_gang import _config as _config
from dask_gang._version import __version__ as __version__

__all__ = [
    "Batches",
    "CheckpointError",
    "DeadlockError",
    "Folder",
    "Gang",
    "GangError",
    "GangPlugin",
    "Handle",
    "InfeasibleError",
    "Job",
    "JournalError",
    "LeaseLostError",
    "MultiLock",
    "Pool",
    "PreemptedError",
    "Rank",
    "RankExitError",
    "StalledError",
    "Status",
    "TimeLimitError",
    "Timeline",
    "WaitTimeoutError",
    "WorkerLostError",
    "actor_index",
    "as_completed",
    "current_rank",
    "dask_setup",
    "force_release",
    "gather",
    "get_job",
    "is_ready",
    "jobs",
    "on_done",
    "ready",
    "register_thread_local",
    "reserve",
    "schedule",
    "spawn",
    "status",
    "submit_driver",
    "submit_gang",
    "task",
    "timeline",
    "wait",
]

if TYPE_CHECKING:
    from dask_gang._data.batches.public import Batches
    from dask_gang._errors import (
        CheckpointError,
        DeadlockError,
        GangError,
        InfeasibleError,
        LeaseLostError,
        PreemptedError,
        RankExitError,
        StalledError,
        TimeLimitError,
        WaitTimeoutError,
        WorkerLostError,
    )
    from dask_gang._gangs.client.gang import Gang
    from dask_gang._gangs.client.reserve import reserve
    from dask_gang._gangs.worker.current import current_rank
    from dask_gang._gangs.worker.rank import Rank
    from dask_gang._jobs.finding import get_job, jobs
    from dask_gang._jobs.handle import Job
    from dask_gang._jobs.submit import submit_driver, submit_gang
    from dask_gang._locks.multilock import MultiLock
    from dask_gang._plugin import GangPlugin, dask_setup
    from dask_gang._pool import Pool, actor_index, schedule
    from dask_gang._readiness import is_ready, on_done, ready
    from dask_gang._storage.folder import Folder
    from dask_gang._tasks import (
        Handle,
        as_completed,
        gather,
        register_thread_local,
        spawn,
        task,
        wait,
    )
    from dask_gang._views.client import force_release, status, timeline
    from dask_gang._views.model import Status, Timeline
    from dask_gang.trials import JournalError
else:
    _EXPORTS = {
        "_data.batches.public": ("Batches",),
        "_errors": (
            "CheckpointError",
            "DeadlockError",
            "GangError",
            "InfeasibleError",
            "LeaseLostError",
            "PreemptedError",
            "RankExitError",
            "StalledError",
            "TimeLimitError",
            "WaitTimeoutError",
            "WorkerLostError",
        ),
        "_gangs.client.gang": ("Gang",),
        "_gangs.client.reserve": ("reserve",),
        "_gangs.worker.current": ("current_rank",),
        "_gangs.worker.rank": ("Rank",),
        "_jobs.handle": ("Job",),
        "_jobs.finding": ("get_job", "jobs"),
        "_jobs.submit": ("submit_driver", "submit_gang"),
        "_locks.multilock": ("MultiLock",),
        "_plugin": ("GangPlugin", "dask_setup"),
        "_pool": ("Pool", "actor_index", "schedule"),
        "_readiness": ("is_ready", "on_done", "ready"),
        "_storage.folder": ("Folder",),
        "_tasks": (
            "Handle",
            "as_completed",
            "gather",
            "register_thread_local",
            "spawn",
            "task",
            "wait",
        ),
        "_views.client": ("force_release", "status", "timeline"),
        "_views.model": ("Status", "Timeline"),
        "trials": ("JournalError",),
    }

    def __getattr__(name):
        if name == "trials":
            return import_module(f"{__name__}.trials")
        for module, names in _EXPORTS.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
