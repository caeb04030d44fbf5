"""Refuses, on the caller's side, code that the cluster's Python cannot load."""

from __future__ import annotations

from contextlib import suppress
from types import CodeType

from distributed import Client

from dask_gang._dask.shielding import other_python_for
from dask_gang._runtime import pythons
from dask_gang._values import pickling


def require_loadable(client: Client, *values: object) -> None:
    """Raise if the values hold bytecode and the scheduler has another minor version of Python.

    A worker would refuse them too, but a job or trial would take that for a failure and retry.
    """
    if (version := other_python_for(client)) is None:
        return
    kinds: set[type] = set()
    # The error for what cannot be pickled comes when the values are sent.
    with suppress(TypeError):
        pickling.check(values, "the call", lambda obj: kinds.add(type(obj)))
    if CodeType in kinds:
        raise pythons.mismatch(pythons.VERSION, version, "the scheduler")
