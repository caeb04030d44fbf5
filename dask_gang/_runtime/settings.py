"""The one reader of the ``gang.*`` settings. Their defaults and meanings are in ``gang.yaml``.

A value from the environment or from a quoted line of YAML arrives as text, so every kind of
setting also takes its usual spellings.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import dask.config

from dask_gang import _arguments

T = TypeVar("T")

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0", "none"), False
)
_NO_LIMIT = ("none", "null", "never", "off", "false")


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    parse: Callable[[object, str], T]

    def get(self) -> T:
        """The present value. A bad one raises an error that names the setting."""
        return self.parse(dask.config.get(self.name), self.name)


def _flag(value: object, name: str) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{name} must be true or false, not {value!r}") from None


def _duration(value: object, name: str) -> float | None:
    return None if str(value).strip().lower() in _NO_LIMIT else _arguments.duration(value, name)


def _count(minimum: int, value: object, name: str) -> int:
    if (isinstance(value, str) and value.strip().isdecimal()) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    return _arguments.whole_number(value, name, minimum=minimum)


MAX_OVERTAKES = Setting("gang.max-overtakes", partial(_count, 0))
MAX_NAMES = Setting("gang.max-names", partial(_count, 1))
MAX_REQUESTS = Setting("gang.max-requests", partial(_count, 1))
LOG_AFTER = Setting("gang.log-after", _duration)
DRAIN_GRACE = Setting("gang.drain.grace", _duration)
DRAIN_RESTART = Setting("gang.drain.restart", _flag)
DRAIN_COPY_TIMEOUT = Setting("gang.drain.copy-timeout", _duration)
TASKS_PATIENCE = Setting("gang.tasks.patience", _duration)
TASKS_BLOCKED_WARNING = Setting("gang.tasks.blocked-warning", _duration)
READINESS_THREADS = Setting("gang.readiness.threads", partial(_count, 1))
POOL_WORKER_TIMEOUT = Setting("gang.pool.worker-timeout", _duration)
POOL_ADAPTIVE_TIMEOUT = Setting("gang.pool.adaptive-timeout", _duration)
TRIALS_MAX_RESOURCE_REQUESTS = Setting("gang.trials.max-resource-requests", partial(_count, 1))
INSPECTION_PAGE = Setting("gang.inspection.page", _flag)
INSPECTION_HISTORY = Setting("gang.inspection.history", partial(_count, 0))
INSPECTION_EVENTS_PER_SECOND = Setting("gang.inspection.events-per-second", partial(_count, 0))
