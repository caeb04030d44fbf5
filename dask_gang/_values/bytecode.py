"""Refuses, on the caller's side, code that the cluster's Python cannot load."""

from __future__ import annotations

from contextlib import suppress
from types import CodeType

from distributed import Client

from dask_gang._dask.shielding import other_python_for
from dask_gang._runtime import pythons
from dask_gang._values import pickling


def require_loadable(client: Client, *values: object) -> None:
    """A worker would refuse it too, but a job or trial would take that for a failure and retry."""
    if (version := other_python_for(client)) is None:
        return
    kinds: set[type] = set()
    with suppress(TypeError):  # Sending the values says what cannot be pickled.
        pickling.check(values, "the call", lambda obj: kinds.add(type(obj)))
    if CodeType in kinds:
        raise pythons.mismatch(pythons.VERSION, version, "the scheduler")
