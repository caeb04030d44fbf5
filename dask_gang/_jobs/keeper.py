"""The *keeper* stands in for the client of a detached job, on the scheduler.

The keeper has the job's call, reports and results on the disk, and moves them a chunk at a time.
Whatever needs unpickling goes to the attempt's `clerk`.
"""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar, cast

import msgpack

from dask_gang._channel.messages import Ended, Message, Problem, Question, Receiver, handles
from dask_gang._channel.scheduler import Hub, Peer
from dask_gang._dask import scheduler as internals
from dask_gang._dask.buffers import own_frames, unwrapped
from dask_gang._errors import GangError, WorkerLostError
from dask_gang._gangs.messages import RankEnded, Stalled
from dask_gang._jobs import disk, messages
from dask_gang._jobs.disk import CHUNK
from dask_gang._jobs.dossier import Dossier
from dask_gang._jobs.record import JobRecord
from dask_gang._leases.lease import Lease
from dask_gang._leases.messages import Warn
from dask_gang._reports.messages import AboutRanks, Acknowledge, Reports
from dask_gang._storage.files import private
from dask_gang._values import chunks, transport
from dask_gang._values.holders import Holders
from dask_gang._values.messages import Collect, DropPiece, Sources, Supply
from dask_gang._values.pieces import Packed, Reference

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

OUTCOME, RESULTS, REPORTS = "outcome", "results", "reports"
_ARGUMENTS = "arguments"
#: For how many seconds a job waits for its clerk's last commit. The worker may be frozen.
_CLOSING = 10
#: For how many seconds to wait for the job's futures to appear, while Dask reads their graph.
_ARRIVING = 60


class Keeper(Receiver):
    problem: Problem | None = None
    job: str | None = None

    def __init__(self, hub: Hub, dossier: Dossier, request: messages.SubmitJob) -> None:
        self.id = dossier.record.id
        self.label = f"nobody: detached by {dossier.record.owner}"
        #: A random name for the present attempt. Only its holders may change the job's files.
        self.token = ""
        #: Called to end the job with an error that no rank would otherwise raise.
        self.on_failure: Callable[[Problem], object] = str
        self._hub, self._dossier, self._disk = hub, dossier, dossier.disk
        self._request = request
        self._clerk: Peer | None = None
        #: The offset of each piece of the large arguments in the file `_ARGUMENTS`.
        self._offsets: dict[str, int] = {}
        #: The workers that have each of those pieces in this attempt, and all workers that got any.
        self._holders: defaultdict[str, Holders] = defaultdict(Holders)
        self._supplied: set[str] = set()
        self._outcome = _no_outcome()
        #: Why the job's reports could not be written, if they could not.
        self._failure: str | None = None

    # Before the job is queued

    async def take_in(self, peer: Peer) -> None:
        """Fetch the job's large arguments from its client, and insert the job into the database."""
        request, call = self._request, self._request.call
        request.call = b""
        await self._keep_futures()
        if not isinstance(call, bytes):
            spans = (
                messages.ReadPiece(id, start, start + CHUNK)
                for id, size in dict(Reference(*call).labels()).items()
                for start in range(0, size, CHUNK)
            )

            async def next_chunk(offset: int) -> bytes:
                return b"" if (span := next(spans, None)) is None else await peer.ask(span)

            await self._disk.fill(partial(self._dossier.path, _ARGUMENTS), next_chunk)
        row = map(disk.pack, (self._dossier.record.pack(), vars(request), call))
        await self._disk.sql(
            "INSERT INTO jobs (id, record, request, call) VALUES (?, ?, ?, ?)", self.id, *row
        )

    async def _keep_futures(self) -> None:
        scheduler, keys = self._hub.scheduler, [*self._request.keys, *self._request.other_futures]
        for _ in range(_ARRIVING * 20):
            if not (unknown := [key for key in keys if key not in scheduler.tasks]):
                return internals.keep(scheduler, self.id, keys)
            await asyncio.sleep(0.05)
        raise GangError(f"the input {unknown[0]!r} was lost, cancelled or released")

    def release_futures(self) -> None:
        internals.release(self._hub.scheduler, self.id)

    def save(self, record: JobRecord | None = None) -> asyncio.Future[Any]:
        """Update the stored record. ``record`` is for the job's end, and also drops the call."""
        packed = disk.pack((record or self._dossier.record).pack())
        call = ", call = NULL" if record is not None else ""
        return self._disk.sql(f"UPDATE jobs SET record = ?{call} WHERE id = ?", packed, self.id)

    # Attempts

    async def prepare(self, lease: Lease) -> messages.SubmitJob:
        """Set up a new attempt, and return the job's request with all that the ranks need."""
        await self._end_attempt()
        self.token, self._outcome = os.urandom(8).hex(), _no_outcome()
        if self._dossier.record.attempts:
            self._dossier.course = await self._dossier.read_course()
            await self._disk.apart(partial(self._remove, RESULTS))
        ((packed,),) = await self._disk.sql("SELECT call FROM jobs WHERE id = ?", self.id)
        call: Packed = disk.unpack(packed)
        if not isinstance(call, bytes):
            call = Reference(*call)._replace(origin=self.id)
            sizes = dict(call.labels())
            self._offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        if self._request.keeping is None:
            return replace(self._request, call=call)
        keeping = messages.Keeping(*self._request.keeping)
        members = [self._hub.workers[address] for address in cast("list[str]", lease.names)]
        if keeping.location is not None:
            await asyncio.gather(*(one.ask(messages.CheckFolder(keeping)) for one in members))
        clerk = self._clerk = members[0]
        storage, is_sharded, covered = await clerk.ask(
            messages.OpenClerk(self.token, self.id, keeping)
        )
        if covered or self._dossier.record.attempts:
            await self._rewind_reports(clerk, covered)
        return replace(
            self._request, call=call, storage=storage, is_sharded=is_sharded, covered=covered
        )

    async def _rewind_reports(self, clerk: Peer, covered: int) -> None:
        """Make the file of reports hold exactly the ``covered`` reports of the checkpoint.

        Those that an earlier job with the same ``path`` has made are fetched from the clerk.
        """
        count = await self._disk.in_order(partial(self._cut_reports, covered))
        while count < covered and (rows := await clerk.ask(messages.GetRows(self.token, count))):
            await self._append_reports(rows)
            count += len(rows)
        self._dossier.reported()

    def _cut_reports(self, most: int) -> int:
        """Truncate the file of reports to at most ``most`` rows, and return how many it has."""
        count = end = 0
        with suppress(FileNotFoundError), open(self._dossier.path(REPORTS), "r+b") as file:
            rows = msgpack.Unpacker(file, max_buffer_size=0)
            with suppress(msgpack.UnpackException, ValueError):  # A crash tore the last row.
                while count < most:
                    rows.skip()
                    count, end = count + 1, rows.tell()
            file.truncate(end)
        self._dossier.reports_edition, self._dossier.reports_kept = os.urandom(4).hex(), most
        self._failure = None
        return count

    def _append_reports(self, rows: Sequence[object]) -> asyncio.Future[None]:
        def append() -> None:
            if self._failure is None:  # After a failure, later rows would hide the gap.
                self._disk.make_parents(path := self._dossier.path(REPORTS))
                with open(path, "ab", opener=private) as file:
                    file.write(b"".join(map(disk.pack, rows)))

        def appended(done: asyncio.Future[None]) -> None:
            if not done.cancelled() and (error := done.exception()):
                self._failure = f"its reports cannot be kept: {error}"
                self.on_failure(("GangError", self._failure))
            self._dossier.reported()

        if not self._dossier.record.has_reports:
            self._dossier.record.has_reports = True
            self.save()
        (done := self._disk.in_order(append)).add_done_callback(appended)
        return done

    async def _end_attempt(self) -> None:
        for address in self._supplied & self._hub.workers.keys():
            for id in self._holders:
                self._hub.workers[address].send(DropPiece(address, id))
        self._holders.clear()
        self._supplied.clear()
        clerk, self._clerk = self._clerk, None
        if clerk is not None:
            closing = clerk.ask(messages.CloseClerk(self.token))
            closing.add_done_callback(lambda _: closing.cancelled() or closing.exception())
            await asyncio.wait([closing], timeout=_CLOSING)
        self.token = ""

    async def conclude(self, record: JobRecord) -> JobRecord:
        """Store the job's end before anybody hears of it, and return the record as stored."""
        await self._end_attempt()
        self.release_futures()
        outcome, self._outcome = self._outcome, _no_outcome()
        # Flush the last reports and log lines.
        await asyncio.wait([self._disk.in_order(lambda: None)])
        record = _unless_lost(record, self._failure)
        try:
            await self._disk.apart(partial(self._store_outcome, record, outcome))
        except GangError as error:
            record = _unless_lost(record, f"its results cannot be kept: {error}")
        try:
            await self.save(record)
        except GangError as error:
            logger.error("The end of %s cannot be recorded in full: %s", self.id, error)
            await asyncio.wait([self._disk.mark_end(self.id, record.state, record.exit_code)])
        return record

    def _store_outcome(self, record: JobRecord, outcome: messages.Outcome) -> None:
        self._remove(_ARGUMENTS)
        if record.state != "done":
            self._remove(RESULTS)
        if record.state != "cancelled":
            self._disk.write(self._dossier.path(OUTCOME), 0, disk.pack(outcome), True)

    def _remove(self, name: str) -> None:
        if (path := self._dossier.path(name)).is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    # What the job would send to its client comes here.

    def send(self, message: Message) -> None:
        if type(message) in self.handlers:
            self.receive(message)
        if isinstance(message, AboutRanks) and self._clerk is not None:
            message.id = self.token
            self._clerk.send(message)

    def ask(self, question: Question[T]) -> asyncio.Future[T]:
        if not isinstance(question, AboutRanks):
            return asyncio.ensure_future(cast("Awaitable[T]", self.receive(question)))
        assert self._clerk is not None
        question.id = self.token
        answer: asyncio.Future[T] = self._clerk.ask(question)
        if isinstance(question, Acknowledge):
            return asyncio.ensure_future(_after(self._disk.in_order(lambda: None), answer))
        return answer

    @handles(Reports)
    def _on_reports(self, message: Reports) -> None:
        self._append_reports(message.rows)

    @handles(RankEnded)
    def _on_rank_ended(self, message: RankEnded) -> None:
        ranks = cast("list[Any]", self._outcome.ranks)
        if message.reply[1]:
            ranks.clear()
            self._outcome = self._outcome._replace(exited=message.exited)
        ranks.append((message.index, message.address, message.reply, message.note))

    @handles(Ended)
    def _on_ended(self, message: Ended) -> None:
        self._outcome = self._outcome._replace(ranks=[], problem=message.problem)

    @handles(Stalled)
    def _on_stalled(self, message: Stalled) -> None:
        self._outcome = self._outcome._replace(stall=(message.ranks, message.stacks))

    @handles(Warn)
    def _on_warn(self, message: Warn) -> None:
        for peer in self._dossier.watchers:
            peer.send(Warn(messages.WATCHER, message.text))

    @handles(Supply)
    async def _supply(self, message: Supply) -> Sources:
        def read(chunk: chunks.Chunk) -> memoryview:
            with open(self._dossier.path(_ARGUMENTS), "rb") as file:
                spans = ((self._offsets[id] + start, end - start) for id, start, end in chunk)
                return chunks.join([_read_span(file, *span) for span in spans])

        address, ids = message.address, [id for id, _ in message.labels]
        self._supplied.add(address)
        found = (
            self._holders[id].source_for(address, message.host, message.failed, True) for id in ids
        )
        holders = {id: holder for id, holder in zip(ids, found, strict=True) if holder}
        own = [label for label in message.labels if label[0] not in holders]
        # One chunk at a time, since sending a chunk takes several times its size in memory.
        await transport.write_chunks(
            partial(self._move, address),
            own,
            lambda chunk: self._disk.apart(partial(read, chunk)),
            window=1,
        )
        return Sources({}, holders, ids, None)

    @handles(Collect)
    async def _collect(self, message: Collect) -> bool:
        reference, references = Reference(*message.reference), self._outcome.references
        rest = chunks.cut(reference.labels())

        async def next_chunk(offset: int) -> bytes | memoryview:
            if (chunk := next(rest, None)) is None:
                return b""
            frames = await self._move(message.address, chunk=chunk)
            return own_frames(list(map(unwrapped, frames)), message.address)[0]

        await self._disk.fill(
            partial(self._dossier.path, f"{RESULTS}/{message.ticket}"), next_chunk
        )
        cast("dict[str, Reference]", references)[message.ticket] = reference
        return False

    async def _move(self, address: str, **request: object) -> Any:
        try:
            return await transport.handler_of(self._hub.scheduler.rpc(address))(**request)
        except OSError as error:
            raise WorkerLostError(f"the scheduler cannot reach worker {address}") from error


def _no_outcome() -> messages.Outcome:
    return messages.Outcome([], {}, None, None)


def _unless_lost(record: JobRecord, loss: str | None) -> JobRecord:
    """Turn a "done" record into a failed one if reports or results could not be stored."""
    if loss is None or record.state != "done":
        return record
    return replace(record, state="failed", exit_code=1, error=loss)


def _read_span(file: Any, offset: int, count: int) -> memoryview:
    file.seek(offset)
    if len(data := file.read(count)) < count:
        raise GangError("the file of the job's arguments is damaged")
    return memoryview(data)


async def _after(first: Awaitable[object], second: Awaitable[T]) -> T:
    await asyncio.wait([asyncio.ensure_future(first)])
    return await second
