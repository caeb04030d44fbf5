"""Sends the plugins to processes that may lack the package, or have another version of it.

A plain pickle would fail there with a bare ModuleNotFoundError, and would keep a new worker from
starting at all. So the source of ``_bootstrap.py`` travels in the pickle. Unlike pickled bytecode,
that works on any version of Python.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib.resources import files

from dask_gang._channel import stream
from dask_gang._version import __version__

PLUGIN_NAME = "dask-gang"

_RUN = "(exec(source, names := {'__name__': 'dask_gang_bootstrap'}), names[function](*args))[1]"


@dataclass
class Recipe:
    """An object that unpickles as the result of calling ``function`` in ``_bootstrap.py``."""

    function: str

    def __reduce__(self) -> tuple[object, ...]:
        variables = {
            "source": files("dask_gang").joinpath("_bootstrap.py").read_text(encoding="utf-8"),
            "function": self.function,
            "args": (__version__, stream.PROTOCOL),
        }
        return eval, (_RUN, variables)
