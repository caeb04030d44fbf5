"""The owner's end of the ranks of a ``gang.run`` or of a job."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Client, Future

from dask_gang import _arguments
from dask_gang._channel.messages import Message, handles
from dask_gang._data.parts import Parts, as_datasets
from dask_gang._errors import LeaseLostError, StalledError, add_note
from dask_gang._gangs import messages
from dask_gang._gangs.client import inputs
from dask_gang._hosting.call import Call, pack, read_reply
from dask_gang._hosting.processes.printing import PrintingLease
from dask_gang._hosting.processes.script import WithLogLevels
from dask_gang._leases.messages import Acquire
from dask_gang._reports.client import Inbox
from dask_gang._reports.messages import AboutRanks
from dask_gang._reports.progress import Progress
from dask_gang._runtime.clients import require_pickle
from dask_gang._runtime.scope import Block
from dask_gang._values.client import Transfers
from dask_gang._values.messages import Collect, Supply


def pack_ranks(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], snapshot: bool = True
) -> Call:
    """Pickle the ranks' call. Do this on the caller's thread, so that mistakes are raised there."""
    _arguments.function(fn, "fn")
    what = "fn or one of its arguments"
    return pack(WithLogLevels(fn), args, kwargs, what, anywhere=True, snapshot=snapshot, many=True)


class RanksLease(PrintingLease):
    """A lease that receives what the ranks report, print, return and raise."""

    def __init__(self, client: Client, kind: str, progress: Progress) -> None:
        require_pickle(client, "the results and errors of ranks")
        super().__init__(client, kind)
        self.progress = progress
        self._transfers = Transfers(client)
        self._inbox: Inbox | None = None
        self._stall: messages.Stalled | None = None
        self._ended: dict[int, messages.RankEnded] = {}
        self._has_outcome = False
        self._over = asyncio.Event()

    def begin_attempt(self) -> None:
        """Forget the earlier ranks. The new ones start from the latest checkpoint."""
        if self._inbox is not None:
            self._transfers.close()
            self._transfers, self._stall, self._ended = Transfers(self.client), None, {}
        self.progress.begin()
        self._inbox = Inbox(self.progress, self._transfers, self._lose)

    async def run(self, request: Acquire, futures: Sequence[Future[Any]]) -> list[Any]:
        """Send the request, whose grant starts the ranks, and return their results."""
        try:
            await inputs.acquire(self, request, futures)
            await self._over.wait()
            if self._inbox is not None:
                await self._inbox.settle()
            if self._stall is not None and isinstance(self.error, StalledError):
                raise StalledError(str(self.error), self._stall.ranks, self._stall.stacks)
            if self.error is not None:
                raise self.error
            if not self._has_outcome:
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
            if self._inbox is not None:
                self._inbox.close()

    def finish(self) -> None:
        super().finish()
        self._over.set()

    def receive(self, message: Message, *args: object) -> Any:
        if isinstance(message, AboutRanks) and self._inbox is not None:
            return self._inbox.receive(message)
        if isinstance(message, Supply | Collect):
            return self._transfers.receive(message)
        return super().receive(message, *args)

    def _read(self, ended: messages.RankEnded) -> Any:
        where = f"rank {ended.index} on worker {ended.address}"
        value, error = read_reply(ended.reply, where, self._transfers)
        if error is None:
            return value
        for note in filter(None, ["" if ended.exited else f"Raised by {where}.", ended.note]):
            add_note(error, note)
        raise error

    @handles(messages.Stalled)
    def _on_stalled(self, message: messages.Stalled) -> None:
        self._stall = message

    @handles(messages.RankEnded)
    def _on_rank_ended(self, message: messages.RankEnded) -> None:
        if failed := bool(message.reply[1]):
            self._ended.clear()
        self._ended[message.index] = message
        if failed or message.is_last:
            self._has_outcome = True
            self.finish()


class RunLease(RanksLease):
    """The lease of one ``gang.run`` or ``gang.launch``, on all the members of the gang."""

    def __init__(self, client: Client, gang: str, progress: Progress) -> None:
        super().__init__(client, "run", progress)
        self.block = Block(self.block.parent_within(gang), gang)
        self.begin_attempt()

    async def call_ranks(
        self, call: Call, data: Mapping[str | None, Parts], name: str | None, program: bool = False
    ) -> list[Any]:
        keys = list(call.inputs)
        request = messages.RunRanks(call.packed, keys, as_datasets(data), program, name=name)
        return await self.run(request, list(call.inputs.values()))
