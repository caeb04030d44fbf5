"""Gives a child the classes, functions and log levels of the caller's script."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from cloudpickle import cloudpickle

#: The annotation in which a trainer's tasks have their submitter's `log_levels`.
LOG_LEVELS = "gang-log-levels"
#: The caller's log levels that this child has taken on, by logger. None outside children.
_adopted: dict[str, int] | None = None


def move_in() -> None:
    """Give the child a ``__main__`` that has whatever arrives from the caller's.

    The standard pickler, which ``torch.save`` and ``multiprocessing`` use, looks for a class there.
    """
    global _adopted
    _adopted = {}
    if logging.lastResort is not None:
        # So a logger with a level prints without a handler of its own.
        logging.lastResort.setLevel(logging.NOTSET)
    del sys.modules["__main__"]  # The new module must come after the template's: see `ending`.
    sys.modules["__main__"] = ModuleType("__main__")
    # A pickle calls these by name, as the last step for each class or function that it contains.
    cloudpickle._class_setstate = _publishing(cloudpickle._class_setstate)
    cloudpickle._function_setstate = _publishing(cloudpickle._function_setstate)


def _publishing(set_state: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(set_state)
    def set_state_and_publish(definition: Any, state: Any) -> Any:
        result = set_state(definition, state)
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            vars(sys.modules["__main__"])[definition.__qualname__] = definition
        return result

    return set_state_and_publish


def log_levels() -> dict[str, int]:
    """The level of each logger of this process that has one."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {one.name: one.level for one in loggers if isinstance(one, logging.Logger) and one.level}


class WithLogLevels:
    """Unpickles as ``target``, and gives a child ``levels``, by default this process's."""

    def __init__(self, target: object, levels: Mapping[str, int] | None = None) -> None:
        self._target = target
        self._levels = log_levels() if levels is None else levels

    def __reduce__(self) -> tuple[object, ...]:
        return _adopt_levels, (self._levels, self._target)


def _adopt_levels(levels: Mapping[str, int], target: object) -> object:
    """Set the caller's log ``levels`` in a child, and return ``target``.

    Only levels that the caller has changed are set, so a level that the child's own code set stays.

    The scheduler's folder has pickled calls of this function, so its name and parameters stay.
    """
    if _adopted is not None:
        for name in _adopted.keys() | levels.keys():
            if (level := levels.get(name, logging.NOTSET)) != _adopted.get(name):
                _adopted[name] = level
                logger = logging.getLogger(name)
                # A library with its own handler has taken its level from the child's environment.
                if logger is logging.root or not logger.handlers:
                    logger.setLevel(level)
    return target
