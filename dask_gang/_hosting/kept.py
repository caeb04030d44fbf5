"""Futures that a call keeps alive without getting their values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from distributed import Future


class Kept:
    """An object holds this if it reads the values itself, by their keys, when it needs them.

    `call.pack` counts the futures among those that must outlive the call. No pickle has them.
    """

    def __init__(self, futures: Iterable[Future[Any]] = ()) -> None:
        self.futures = tuple(futures)

    def __reduce__(self) -> tuple[object, ...]:
        return Kept, ()
