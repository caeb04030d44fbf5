"""Sends the plugins to processes that may lack the package, or have another version of it.

A plain pickle would fail there with a bare ModuleNotFoundError, and would keep a new worker from
starting at all. So the source of `_remote` travels in the pickle. Unlike pickled bytecode, that
works on any version of Python.
"""

from __future__ import annotations

import inspect
from typing import Any

import dask_gang
from dask_gang._channel import _remote, stream

_RUN = "(exec(source, names := {'__name__': 'dask_gang_bootstrap'}), names[function](*args))[1]"


class Recipe:
    """Unpickles as the result of the function of that name in `_remote`."""

    def __init__(self, function: str) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        variables = {
            "source": inspect.getsource(_remote),
            "function": self.function,
            "args": (dask_gang.__version__, stream.PROTOCOL),
        }
        return eval, (_RUN, variables)
