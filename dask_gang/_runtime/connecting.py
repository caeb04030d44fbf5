"""Lets ``get_client()`` work in a driver's script that has made no client.

This module is imported just before ``distributed`` is, so it must not import ``distributed``.
"""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

from dask_gang._runtime.imports import after_import

_hooks = ExitStack()
_lock = threading.RLock()
_clients: list[object] = []


def connect_on_demand() -> None:
    """Wrap ``get_client`` as soon as it exists, before Dask's other modules import the name."""
    _hooks.enter_context(after_import("distributed.worker", _replace))


def _replace() -> None:
    names = vars(sys.modules["distributed.worker"])
    plain = names["get_client"]

    @functools.wraps(plain)
    def get_client(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            with suppress(ValueError):
                return plain(*args, **kwargs)
            if not _clients:
                _clients.append(sys.modules["distributed"].Client())
        return plain(*args, **kwargs)

    names["get_client"] = get_client
