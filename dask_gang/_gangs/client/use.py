"""The block of a gang: what is submitted in it belongs to the gang."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Generic, NamedTuple, TypeVar

from distributed import Client

from dask_gang._gangs.client.block import (
    SUBMISSIONS,
    check_copy,
    check_copy_async,
    give_lightgbm_turns,
)
from dask_gang._gangs.client.lease import GangLease
from dask_gang._runtime import scope

G = TypeVar("G")


class Held(NamedTuple):
    """A gang that is held. A pickled copy has no lease."""

    id: str
    client: Client
    lease: GangLease | None


class GangBlock(Generic[G]):
    """The context manager of ``gang.use()``, for ``with`` or ``async with``.

    Entering it returns ``gang``. ``held()`` describes the gang, or raises if it is not held.
    """

    def __init__(self, gang: G, held: Callable[[], Held]) -> None:
        self._gang = gang
        self._held = held
        #: For each time that the block has been entered: the gang, and the id of the lease that is
        #: the parent of requests made in the block.
        self._entered: list[tuple[Held, str]] = []

    def __enter__(self) -> G:
        if (held := self._held()).lease is None:
            check_copy(held.client, held.id)
        return self._enter(held)

    async def __aenter__(self) -> G:
        if (held := self._held()).lease is None:
            await check_copy_async(held.client, held.id)
        return self._enter(held)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        held = self._entered[-1][0]
        self.leave()
        if held.lease is not None:
            held.lease.raise_if_unheard(error, in_block=True)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def leave(self) -> None:
        """End the block, and raise nothing."""
        if self._entered:
            scope.leave_block([self._entered.pop()[1]])
            SUBMISSIONS.__exit__()

    def _enter(self, held: Held) -> G:
        SUBMISSIONS.__enter__()
        give_lightgbm_turns()
        scope.step_aside()
        parent = scope.block_for(held.client).parent_within(held.id)
        self._entered.append((held, parent))
        scope.enter_block(parent, gang=held.id, client=held.client)
        return self._gang
