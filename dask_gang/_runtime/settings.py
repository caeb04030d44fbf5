"""The one reader of the ``gang.*`` settings. Their defaults and meanings are in ``gang.yaml``.

A value from the environment or from a quoted line of YAML arrives as text, so every kind of
setting also takes its usual spellings. `check` parses them all before anything is held, so that a
mistake does not first show halfway through somebody's work.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal, TypeVar

import dask.config
from dask.utils import parse_bytes

from dask_gang import _arguments
from dask_gang._config import DEFAULTS

T = TypeVar("T", covariant=True)

_FLAGS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0", "none"), False
)
_NO_LIMIT = ("none", "null", "never", "off", "no", "false")
_SETTINGS: dict[str, Setting[object]] = {}


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    parse: Callable[[object, str], T]
    #: Whether only workers read this setting.
    only_workers: bool = False

    def __post_init__(self) -> None:
        _SETTINGS[self.name] = self

    def get(self) -> T:
        """The present value. A bad one raises an error that names the setting."""
        # Setting a whole section, as in ``set({"gang": {...}})``, removes the defaults in it.
        default = dask.config.get(self.name, config=DEFAULTS)
        return self.parse(dask.config.get(self.name, default), self.name)


def check(where: str = "in this process", *, for_workers: bool = True) -> None:
    """Raise a ValueError that names every bad value and every unknown key.

    Without ``for_workers``, the values that only workers read are left to them, so that a
    configuration that a whole cluster shares is reported where it does harm.
    """
    problems = [*_unknown_keys("gang", dask.config.get("gang", None)), *_misplaced_keys()]
    for setting in _SETTINGS.values():
        if for_workers or not setting.only_workers:
            try:
                setting.get()
            except (TypeError, ValueError) as error:
                problems.append(str(error))
    if problems:
        raise ValueError(f"bad Dask configuration {where}: {'; '.join(problems)}")


def _unknown_keys(name: str, value: object) -> Iterator[str]:
    if name in _SETTINGS:
        return
    inside = [known for known in _SETTINGS if known.startswith(f"{name}.")]
    if isinstance(value, Mapping) and value:
        for key, inner in value.items():
            if "." in str(key):
                yield f"{name} has the key {key!r}: write it as nested keys, without a dot"
            else:
                yield from _unknown_keys(f"{name}.{str(key).replace('_', '-')}", inner)
    elif not inside:
        close = difflib.get_close_matches(name, _SETTINGS, 1, cutoff=0.75)
        yield f"there is no setting {name}" + (f" (did you mean {close[0]}?)" if close else "")
    elif value not in (None, {}):
        yield f"{name} is a section with settings such as {inside[0]}, and cannot be {value!r}"


def _misplaced_keys() -> Iterator[str]:
    """Describe each setting that is spelled so that Dask takes it for an unrelated key.

    Examples are ``DASK_GANG_LOG_AFTER``, and ``gang.log-after:`` in YAML.
    """
    spellings = {re.sub(r"[._-]+", "_", name): name for name in _SETTINGS}
    for key in map(str, list(dask.config.config)):
        if name := spellings.get(re.sub(r"[._-]+", "_", key.lower())):
            variable = "DASK_" + name.upper().replace(".", "__").replace("-", "_")
            yield f"{key!r} has no effect: write {name} as nested keys, or as {variable}"
        elif key.startswith("gang."):
            yield f"there is no setting {key}"


def _flag(value: object, name: str) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{name} must be true or false, not {value!r}") from None


def _flag_or_auto(value: object, name: str) -> bool | Literal["auto"]:
    if (word := str(value).strip().lower()) == "auto":
        return "auto"
    if word not in _FLAGS:
        raise ValueError(f"{name} must be auto, true or false, not {value!r}")
    return _FLAGS[word]


def _duration(value: object, name: str) -> float | None:
    return None if str(value).strip().lower() in _NO_LIMIT else _arguments.duration(value, name)


def _choice(choices: tuple[str, ...], value: object, name: str) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return word


def _count(minimum: int, value: object, name: str) -> int:
    if isinstance(value, str):
        with suppress(ValueError):  # YAML takes 1e6 for text.
            value = int(value) if value.strip().isdecimal() else float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _arguments.whole_number(value, name, minimum=minimum)


def _count_or_auto(value: object, name: str) -> int | None:
    return None if str(value).strip().lower() == "auto" else _count(0, value, name)


def _bytes(value: object, name: str) -> int:
    with suppress(ValueError, OverflowError):
        if not isinstance(value, bool) and (size := parse_bytes(str(value))) >= 1000:
            return size
    raise ValueError(f"{name} must be a size of at least 1 kB, such as '500 MB', not {value!r}")


def _folder(value: object, name: str) -> str | None:
    if str(value).strip().lower() in ("", *_NO_LIMIT):
        return None
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        raise ValueError(f"{name} must be a folder on the scheduler's machine, not {value!r}")
    return os.path.abspath(os.path.expanduser(os.path.expandvars(value)))


def _words(value: object, name: str) -> tuple[str, ...]:
    words = re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value or ()
    if not isinstance(words, list | tuple) or not all(str(word).isidentifier() for word in words):
        raise ValueError(f"{name} must be a list of top-level packages, not {value!r}")
    return tuple(map(str, words))


def as_key(name: object) -> str:
    """Normalize an account's name, since Dask changes the case and hyphens of variables' keys."""
    return str(name).strip().casefold().replace("-", "_")


def _weights(value: object, name: str) -> dict[str, float]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must map accounts to numbers, not {_arguments.shown(value)}")
    weights = {}
    for account, weight in (value or {}).items():
        key, where = as_key(account), f"{name}.{account}"
        if isinstance(weight, Mapping):  # Dask has split a name such as ada.lovelace.
            weights.update({f"{key}.{rest}": w for rest, w in _weights(weight, where).items()})
            continue
        with suppress(ValueError):
            weight = float(weight) if isinstance(weight, str) else weight
        weights[key] = _arguments.finite_number(weight, where)
        if weights[key] <= 0:
            raise ValueError(f"{where} must be above zero, not {weight!r}")
    return weights


def _above_zero(value: object, name: str) -> float | None:
    if (seconds := _duration(value, name)) == 0:
        raise ValueError(f"{name} must be above zero, not {value!r}")
    return seconds


MAX_OVERTAKES = Setting("gang.max-overtakes", _count_or_auto)
MAX_NAMES = Setting("gang.max-names", partial(_count, 1))
MAX_REQUESTS = Setting("gang.max-requests", partial(_count, 1))
LOG_AFTER = Setting("gang.log-after", _duration)
DRAIN_GRACE = Setting("gang.drain.grace", _duration)
DRAIN_RESTART = Setting("gang.drain.restart", _flag)
DRAIN_COPY_TIMEOUT = Setting("gang.drain.copy-timeout", _duration)
TASKS_PATIENCE = Setting("gang.tasks.patience", _duration, only_workers=True)
TASKS_RETIRE_TIMEOUT = Setting("gang.tasks.retire-timeout", _duration)
TASKS_BLOCKED_WARNING = Setting("gang.tasks.blocked-warning", _duration, only_workers=True)
READINESS_THREADS = Setting("gang.readiness.threads", partial(_count, 1))
POOL_WORKER_TIMEOUT = Setting("gang.pool.worker-timeout", _duration)
POOL_ADAPTIVE_TIMEOUT = Setting("gang.pool.adaptive-timeout", _duration)
TRIALS_MAX_RESOURCE_REQUESTS = Setting("gang.trials.max-resource-requests", partial(_count, 1))
INSPECTION_PAGE = Setting("gang.inspection.page", _flag_or_auto)
INSPECTION_HISTORY = Setting("gang.inspection.history", partial(_count, 0))
INSPECTION_EVENTS_PER_SECOND = Setting("gang.inspection.events-per-second", partial(_count, 0))
SHARED_MEMORY = Setting("gang.shared-memory", _flag)
ISOLATION = Setting("gang.isolation", partial(_choice, ("thread", "process")))
PROCESSES_GRACE = Setting("gang.processes.grace", _duration)
PROCESSES_EXIT_TIMEOUT = Setting("gang.processes.exit-timeout", _duration, only_workers=True)
PROCESSES_FORK = Setting("gang.processes.fork", _flag, only_workers=True)
PROCESSES_PRELOAD = Setting("gang.processes.preload", _words, only_workers=True)
GROW_AFTER = Setting("gang.grow-after", _duration)
ORDER = Setting("gang.order", partial(_choice, ("arrival", "fair")))
FAIR_WEIGHTS = Setting("gang.fair.weights", _weights)
FAIR_HALF_LIFE = Setting("gang.fair.half-life", _above_zero)
PREEMPTION_GRACE = Setting("gang.preemption.grace", _duration)
IDLE_TIMEOUT = Setting("gang.idle-timeout", _duration)
TIME_LIMIT = Setting("gang.time-limit", _above_zero)
MAX_TIME_LIMIT = Setting("gang.max-time-limit", _above_zero)
MAX_CODE_SIZE = Setting("gang.working-dir.max-size", _bytes)
JOBS_FOLDER = Setting("gang.jobs.folder", _folder)
JOBS_RETENTION = Setting("gang.jobs.retention", _duration)
JOBS_MAX_LOG_SIZE = Setting("gang.jobs.max-log-size", _bytes)
JOBS_DRIVERS_PER_WORKER = Setting("gang.jobs.drivers-per-worker", partial(_count, 1))
