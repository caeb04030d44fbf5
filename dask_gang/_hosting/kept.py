"""Futures that a call keeps alive without getting their values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from distributed import Future


class Kept:
    """The futures of an object, such as `Batches`, that fetches their values itself by key.

    `call.pack` counts these futures among those that must outlive the call. A `Kept` unpickles
    empty.
    """

    def __init__(self, futures: Iterable[Future[Any]] = ()) -> None:
        self.futures = tuple(futures)

    def __reduce__(self) -> tuple[object, ...]:
        return Kept, ()
