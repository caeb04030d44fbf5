"""Keeps a `task` from crashing a worker that lacks the package, or that has another Python.

A `task` is submitted through Dask alone, perhaps before the plugin has been registered. So a
process that defines or unpickles one takes these precautions itself, and keeps them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FunctionType, MethodType

from distributed import Scheduler
from distributed.scheduler import TaskState

from dask_gang._dask import shielding
from dask_gang._errors import GangError
from dask_gang._runtime import pythons
from dask_gang._version import __version__

#: The attribute that marks the function of a `task`. It survives pickling and `functools.wraps`.
MARK = "_dask_gang_task"
#: The key in ``Worker.extensions`` where `_bootstrap` puts why the plugin could not be set up.
UNFIT = "dask-gang unfit"

_FOR_GOOD = ExitStack()
#: Set while a graph is pickled for a scheduler with another Python. A `Stamp` calls it, to raise.
_refuse: ContextVar[Callable[[], None] | None] = ContextVar("dask_gang.refuse", default=None)


class Stamp:
    """Pickled beside bytecode that Dask pickles. Loading it on another Python version raises."""

    def __init__(self, made_by: str = pythons.VERSION) -> None:
        pythons.require(made_by)
        take_precautions()

    def __reduce__(self) -> tuple[object, ...]:
        if (refuse := _refuse.get()) is not None:
            refuse()
        return Stamp, (pythons.VERSION,)


@functools.cache
def take_precautions() -> None:
    _FOR_GOOD.enter_context(shielding.shielding(_advise_without_plugin))
    _FOR_GOOD.enter_context(shielding.submitting_to_other_pythons(_refusing_bytecode))


def advice_for(scheduler: Scheduler, address: str, has_plugin: bool) -> str | None:
    """The advice to give if this worker cannot load a task. None if the worker should be fine."""
    if (other := shielding.other_python_of(scheduler, address)) is not None:
        return f"It has Python {other} and the scheduler {pythons.VERSION}, which must be the same."
    if has_plugin:
        return None
    return f"Install dask-gang {__version__} there, with all that the task imports."


def _advise_without_plugin(scheduler: Scheduler, task: TaskState, address: str) -> str | None:
    """`advice_for` a `task`, on a scheduler without the plugin.

    The plugin, once it is there, knows which workers need shielding, and shields all their tasks.
    """
    if "gang_channel" in scheduler.handlers:
        return None
    functions = shielding.functions_in(task.run_spec)
    if any(isinstance(f, FunctionType | MethodType) and hasattr(f, MARK) for f in functions):
        return advice_for(scheduler, address, has_plugin=False)
    return None


@contextmanager
def _refusing_bytecode(version: str) -> Iterator[None]:
    refusals: list[GangError] = []

    def refuse() -> None:
        refusals.append(pythons.mismatch(pythons.VERSION, version, "the scheduler"))
        raise refusals[-1]

    token = _refuse.set(refuse)
    try:
        yield
    except Exception:
        if refusals:  # Dask's own error says only that the graph could not be serialized.
            raise refusals[-1] from None
        raise
    finally:
        _refuse.reset(token)
