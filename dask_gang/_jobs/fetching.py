"""Brings the reports and the outcome of a detached job from the scheduler's disk to a client."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

import msgpack

from dask_gang._channel.client import Channel
from dask_gang._channel.messages import to_error
from dask_gang._dask.buffers import empty_buffer
from dask_gang._errors import GangError, StalledError, add_note
from dask_gang._hosting.call import read_reply
from dask_gang._jobs import disk, messages
from dask_gang._jobs.keeper import OUTCOME, RESULTS
from dask_gang._jobs.record import JobRecord
from dask_gang._reports.progress import Progress
from dask_gang._runtime import clients
from dask_gang._values import payload
from dask_gang._values.client import Transfers
from dask_gang._values.memory import Block
from dask_gang._values.pieces import Reference


class ReportCopy:
    """Keeps a `Progress` in step with the file of a job's reports."""

    def __init__(self, job: str, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._edition, self._offset = "", 0
        self._rows = msgpack.Unpacker(max_buffer_size=0)
        #: How many rows of the file's present edition have been read, and how many of its first
        #: rows ``on_report`` has already seen in an earlier edition.
        self._count = self._known = 0
        self._turn = asyncio.Lock()

    async def update(self, channel: Channel) -> None:
        clients.require_pickle(channel.client, f"the reports of {self._job}")
        async with self._turn:
            data = None
            while data is None or len(data) == disk.CHUNK:
                question = messages.ReadReports(self._job, self._edition, self._offset)
                edition, kept, data = await channel.ask(question)
                if edition != self._edition:
                    self._start_over(edition, kept)
                self._offset += len(data)
                self._rows.feed(data)
                self._take(list(self._rows))

    def _start_over(self, edition: str, kept: int | None) -> None:
        """Read the file from its start, since a new attempt has truncated it to ``kept`` rows."""
        self._edition, self._offset, self._count = edition, 0, 0
        self._rows = msgpack.Unpacker(max_buffer_size=0)
        self._known, self._progress.reports = len(self._progress.reports[:kept]), []
        if kept is not None:
            marks = (*self._progress.resumptions, kept)
            self._progress.resumptions = [at for at in marks if 0 < at <= kept]

    def _take(self, rows: list[bytes]) -> None:
        try:
            reports = [pickle.loads(row) for row in rows]
        except Exception as cause:
            self._edition = ""  # Start over at the next try, so that no row is skipped.
            raise payload.caused_by(cause, "a report cannot be unpickled here:") from cause
        old = max(self._known - self._count, 0)
        self._progress.reports += reports[:old]
        if reports[old:]:
            self._progress.add(reports[old:])
        self._count += len(rows)


async def read_outcome(channel: Channel, record: JobRecord) -> tuple[Any, Exception | None]:
    """The result of an ended job and None, or None and its exception."""
    if not record.detached:
        why = f"{record.id} was not detached, so only its own client has its result"
        return None, GangError(why if record.error is None else record.error)
    clients.require_pickle(channel.client, f"the results of {record.id}")
    parts: list[bytes] = []
    if not await _read(channel, record.id, OUTCOME, parts.append):
        return None, GangError(record.error or f"the result of {record.id} is gone from the disk")
    outcome = messages.Outcome(*disk.unpack(b"".join(parts)))
    if outcome.problem is not None:
        error = to_error(outcome.problem)
        if isinstance(error, StalledError) and outcome.stall is not None:
            error = StalledError(str(error), *outcome.stall)
        return None, error
    transfers, results = Transfers(channel.client), []
    for index, address, reply, note in sorted(outcome.ranks):
        if isinstance(ticket := reply[0], str) and record.state == "done":
            reference = Reference(*outcome.references[ticket])
            transfers.put(ticket, reference, await _pieces(channel, record.id, ticket, reference))
        where = (
            f"{'the driver' if record.kind == 'driver' else f'rank {index}'} on worker {address}"
        )
        value, failure = await asyncio.to_thread(read_reply, reply, where, transfers)
        if failure is not None:
            who = f"Raised by {where}." if reply[1] and not outcome.exited else ""
            for line in filter(None, [who, note]):
                add_note(failure, line)
            return None, failure
        results.append(value)
    if record.state != "done":
        return None, GangError(record.error)
    return results[0] if record.kind == "driver" else results, None


async def _pieces(channel: Channel, job: str, ticket: str, reference: Reference) -> list[Block]:
    views = [empty_buffer(size) for _, size in reference.labels()]
    rest = views[::-1]

    def put(chunk: bytes) -> None:
        data = memoryview(chunk)
        while data and rest:
            count = min(len(data), len(view := rest.pop()))
            view[:count], data = data[:count], data[count:]
            if count < len(view):
                rest.append(view[count:])

    await _read(channel, job, f"{RESULTS}/{ticket}", put)
    if rest:
        raise GangError(f"the result of {job} is missing or cut short on the scheduler's disk")
    return [Block(view) for view in views]


async def _read(channel: Channel, job: str, name: str, put: Callable[[bytes], object]) -> bool:
    """Pass each chunk of a job's file to ``put``. Return False if the file does not exist."""
    offset = 0
    while (chunk := await channel.ask(messages.ReadFile(job, name, offset))) is not None:
        put(chunk)
        if len(chunk) < disk.CHUNK:
            return True
        offset += len(chunk)
    return False
