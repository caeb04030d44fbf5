"""What a child takes over from the place of its ``spawn``, wherever it runs."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping
from typing import Any

import dask

from dask_gang._runtime.scope import NO_BLOCK, Block, current_block

#: The annotations that count as options of a child. Its own children do not inherit them, or else
#: the retries of all levels would multiply.
OPTIONS = ("workers", "resources", "allow_other_workers", "retries")


class Inherited:
    """A whole tree mostly shares one, so its context is made only once."""

    def __init__(self, block: Block = NO_BLOCK, annotations: Mapping[str, Any] = {}) -> None:
        self.block = block
        self.annotations = {k: v for k, v in annotations.items() if k not in OPTIONS}
        self.options = {k: v for k, v in annotations.items() if k in OPTIONS}
        #: The very mapping that it was made from, and the one that the children find.
        self._given = annotations
        self.context, self._found = contextvars.Context().run(self._enter)

    def __reduce__(self) -> tuple[object, ...]:
        return Inherited, (self.block, self.annotations)

    def matches(self, block: Block, annotations: Mapping[str, Any]) -> bool:
        """Whether it is also what a child gets that is spawned with these around it."""
        if block is not self.block:
            return False
        if annotations is self._given:
            return True
        return not self.options and (annotations is self._found or not (annotations or self._found))

    def _enter(self) -> tuple[contextvars.Context, Mapping[str, Any]]:
        current_block.set(self.block)
        with dask.annotate(**self.annotations):
            return contextvars.copy_context(), dask.get_annotations()


NOTHING = Inherited()
