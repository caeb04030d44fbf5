"""Lets the scheduler's other work go on while a view goes through a long list."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

T = TypeVar("T")

#: This many items take a few milliseconds to filter, copy or encode.
_AT_ONCE = 1000


async def in_turns(items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
    """Yield the items in parts, and let the event loop run before each."""
    for start in range(0, len(items), _AT_ONCE):
        await asyncio.sleep(0)
        yield items[start : start + _AT_ONCE]
