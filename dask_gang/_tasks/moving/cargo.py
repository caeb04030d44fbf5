"""Brings the large arguments and results of children from the worker at the other end of a link."""

from __future__ import annotations

import asyncio
import weakref
from functools import partial

from dask_gang._channel.worker import Agent
from dask_gang._errors import GangError
from dask_gang._runtime.loops import post
from dask_gang._tasks.arguments import Shared
from dask_gang._tasks.moving.link import LargeOutcome, ReadShared, WorkerLink
from dask_gang._tasks.moving.parcels import Outcome
from dask_gang._values import memory, pieces, transport
from dask_gang._values.holders import Holders
from dask_gang._values.memory import Block
from dask_gang._values.messages import Sources, Supply
from dask_gang._values.pieces import Bulk, Piece, Reference
from dask_gang._values.worker import PieceService


class Cargo:
    """One worker's transfers of large values, in both directions. Use it on the worker's loop."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._pieces = agent.service(PieceService)
        self._holders: weakref.WeakKeyDictionary[Piece, Holders] = weakref.WeakKeyDictionary()
        #: The results of children that ran here, which their parents' workers have yet to fetch.
        self.offered: set[Bulk] = set()

    def sources_for(self, message: Supply) -> Sources | None:
        """Tell another worker where to read the pieces that it asks for, or None if it cannot.

        The source is this worker, or the first worker on the asker's host that has read the piece.
        """
        wanted = [piece for id, _ in message.labels if (piece := pieces.by_id.get(id))]
        if len(wanted) < len(message.labels) or self._pieces.address in message.failed:
            return None
        holders = {piece.id: self._pieces.address for piece in wanted}
        is_afar = message.host not in (None, memory.host())
        kept = [piece for piece in wanted if piece.is_for_many and is_afar]
        for piece in kept:
            known = self._holders.setdefault(piece, Holders())
            if first := known.source_for(message.address, message.host, message.failed, False):
                holders[piece.id] = first
        return Sources({}, holders, [piece.id for piece in kept], None)

    async def fetch_argument(
        self, link: WorkerLink, shared: Shared
    ) -> tuple[Reference, list[Block]]:
        """Read a large argument from the worker at the other end of ``link``.

        This gives up if that worker is frozen, because this one asks for no other children
        meanwhile.
        """

        async def fetch() -> tuple[Reference, list[Block]]:
            reference = Reference(*await link.ask(ReadShared(shared.name or "")))
            drop = partial(self._drop, reference)
            weakref.finalize(shared, post, self._agent.loop, drop).atexit = False
            return reference, await self._pieces.receive_from(link.ask, "", reference)

        return await transport.unless_frozen(fetch(), link.address, self._agent.stream)

    def offer_result(self, link: WorkerLink, number: int, outcome: Outcome) -> None:
        """Let the other worker fetch a child's large result. Any thread may call this.

        The result is snapshotted first, because this worker's next children may change its arrays.
        """
        kind, frames, seconds, has_children = outcome

        async def offer(bulk: Bulk) -> None:
            self.offered.add(bulk)
            try:
                await link.ask(LargeOutcome(number, (kind, bulk.reference, seconds, has_children)))
            except GangError:
                pass  # The link has ended, and the other worker runs the child again.
            finally:
                self.offered.remove(bulk)

        self._agent.background.submit(partial(offer, pieces.name(frames.snapshot())))

    async def fetch_result(self, link: WorkerLink, outcome: Outcome) -> Outcome:
        """Fetch a large result into ``outcome``. On failure, return an "unfit" outcome instead."""
        kind, data, seconds, has_children = outcome
        reference = Reference(*data)
        handler = transport.handler_of(self._agent.worker.rpc(link.address))
        try:
            blocks = await transport.take(handler, reference.labels(), link.address)
            return kind, await asyncio.to_thread(reference.frames, blocks), seconds, has_children
        except (OSError, GangError) as error:
            return "unfit", f"its result did not arrive: {error}", seconds, has_children

    def _drop(self, reference: Reference) -> None:
        for id, _ in reference.labels():
            self._pieces.drop(id)
