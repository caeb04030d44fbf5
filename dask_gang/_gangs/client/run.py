"""One ``gang.run``, from its caller's side."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Client

from dask_gang import _arguments
from dask_gang._bulk.client import Transfers
from dask_gang._bulk.messages import Collect, Supply
from dask_gang._channel.messages import Message, handles
from dask_gang._data.parts import Parts, as_datasets
from dask_gang._errors import LeaseLostError, StalledError, add_note
from dask_gang._gangs import messages
from dask_gang._hosting.call import Call, pack, read_reply
from dask_gang._hosting.processes.printing import PrintingLease
from dask_gang._locks.multilock import STOCK_LOCK
from dask_gang._reports.client import Inbox
from dask_gang._reports.messages import FromRank
from dask_gang._reports.progress import Progress
from dask_gang._runtime.scope import Block


def pack_ranks(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], snapshot: bool = True
) -> Call:
    """Call it in the caller, so that mistakes show there."""
    _arguments.function(fn, "fn")
    what = "fn or one of its arguments"
    return pack(fn, args, kwargs, what, anywhere=True, snapshot=snapshot, many=True)


class RunLease(PrintingLease):
    #: Whether its ranks replace themselves with a program.
    program = False

    def __init__(
        self, client: Client, gang: str, members: Sequence[str], progress: Progress
    ) -> None:
        """``members`` has the address of each rank."""
        super().__init__(client, "run")
        self.block = Block(self.block.parent_within(gang), gang)
        #: With this it may end at a checkpoint, to make way for a larger gang. Then it is growing.
        self.grow_after: float | None = None
        self.is_growing = False
        self._members = members
        self._transfers = Transfers(client)
        self._attempt = progress.attempt
        self._inbox = Inbox(progress, self._transfers, self._lose)
        self._stall: messages.Stalled | None = None
        self._ended: dict[int, messages.RankEnded] = {}
        self._over = asyncio.Event()

    async def run(
        self,
        call: Call,
        data: Mapping[str | None, Parts],
        name: str | None,
        stall_timeout: float | None,
    ) -> list[Any]:
        """Take the lease, which starts the ranks, and return their results."""
        request = messages.Run(
            call.packed,
            list(call.inputs),
            as_datasets(data),
            self._attempt,
            None if self.program else stall_timeout,  # A program has no way to report.
            self.grow_after,
            self.program,
            name=name,
        )
        try:
            await self.acquire(request, STOCK_LOCK)
            await self._over.wait()
            if self._stall is not None and isinstance(self.error, StalledError):
                raise StalledError(str(self.error), self._stall.ranks, self._stall.stacks)
            if self.error is not None:
                raise self.error
            if not self._has_outcome():
                owner = "its owner" if self.scope is None else f"its owner, {self.scope.label},"
                raise LeaseLostError(f"the run was stopped, because {owner} has ended")
        except BaseException:
            self.abandon()
            self.mark_reported()
            raise
        else:
            return [self._read(self._ended.pop(index)) for index in sorted(self._ended)]
        finally:
            self._transfers.close()

    def finish(self) -> None:
        super().finish()
        self._over.set()

    def _has_outcome(self) -> bool:
        """Whether every rank has returned, or one has failed."""
        ended = self._ended.values()
        return len(ended) == len(self._members) or any(one.reply[1] for one in ended)

    def receive(self, message: Message, *args: object) -> Any:
        if isinstance(message, FromRank):
            return self._inbox.receive(message)
        if isinstance(message, Supply | Collect):
            return self._transfers.receive(message)
        return super().receive(message, *args)

    def _read(self, ended: messages.RankEnded) -> Any:
        where = f"rank {ended.index} on worker {self._members[ended.index]}"
        value, error = read_reply(ended.reply, where, self._transfers)
        if error is None:
            return value
        for note in filter(None, [f"Raised by {where}.", ended.note]):
            add_note(error, note)
        raise error

    @handles(messages.Stalled)
    def _on_stalled(self, message: messages.Stalled) -> None:
        self._stall = message

    @handles(messages.Growing)
    def _on_growing(self, message: messages.Growing) -> None:
        self.is_growing = True

    @handles(messages.RankEnded)
    def _on_rank_ended(self, message: messages.RankEnded) -> None:
        if failed := bool(message.reply[1]):
            self._ended.clear()
        self._ended[message.index] = message
        if failed or len(self._ended) == len(self._members):
            self.finish()
