"""What a child takes over from the place of its ``spawn``, wherever it runs."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping
from typing import Any

import dask

from dask_gang._runtime.scope import NO_BLOCK, Block, current_block

#: The annotations that count as options of a child. That child's own children do not inherit them,
#: or else the retries of all levels would multiply.
OPTIONS = ("workers", "resources", "allow_other_workers", "retries")


class Inherited:
    """The lock and gang blocks and the Dask annotations that were in force at a `spawn`.

    The jobs of a tree mostly share one instance, so that ``context`` is built only once.
    """

    def __init__(self, block: Block = NO_BLOCK, annotations: Mapping[str, Any] = {}) -> None:
        self.block = block
        self.annotations = {k: v for k, v in annotations.items() if k not in OPTIONS}
        self.options = {k: v for k, v in annotations.items() if k in OPTIONS}
        #: `_given` is the mapping that was passed in, and `_found` is what ``dask.get_annotations``
        #: returns in the children. `matches` compares both by identity.
        self._given = annotations
        self.context, self._found = contextvars.Context().run(self._enter)

    def __reduce__(self) -> tuple[object, ...]:
        return Inherited, (self.block, self.annotations)

    def matches(self, block: Block, annotations: Mapping[str, Any]) -> bool:
        """Whether this instance also serves a child spawned under ``block`` and ``annotations``."""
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
