"""Hands a detached job to the scheduler, on its client."""

from __future__ import annotations

import contextvars
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from distributed import Client, Future

from dask_gang._channel.client import Channel, open_channel_of
from dask_gang._display.live import Display
from dask_gang._errors import GangError
from dask_gang._hosting.call import Call
from dask_gang._jobs import messages
from dask_gang._jobs.record import JobRecord
from dask_gang._jobs.remote import RemoteJob, watcher_of
from dask_gang._reports.callbacks import Callbacks
from dask_gang._runtime import clients
from dask_gang._runtime.scope import current_scope
from dask_gang._runtime.waiting import block
from dask_gang._values import pieces


def detach(
    client: Client,
    request: messages.SubmitJob,
    call: Call,
    data: Sequence[Future[Any]] = (),
    callbacks: Callbacks | None = None,
    display: Display | None = None,
) -> RemoteJob:
    """Submit a detached job and return its handle. A synchronous client waits for the hand-over.

    The job is in no gang and has no owner, whatever ``with`` block or task the caller is in.
    """
    request.id = f"job-{os.urandom(6).hex()}"
    request.other_futures = [key for key in call.kept if key not in call.inputs]
    futures, watcher = [*data, *call.kept.values()], watcher_of(client)
    if lost := [one.key for one in futures if one.client is not None and one.cancelled()]:
        raise GangError(f"the input {lost[0]!r} was lost, cancelled or released")
    kind: Any = "driver" if request.is_driver else "gang"
    record = JobRecord(request.id, request.name, kind, True, "", time.time(), path=request.path)
    job = watcher.jobs[request.id] = RemoteJob(watcher, record, callbacks)
    job.is_wanted = True
    job.follows_reports |= display is not None or clients.is_asynchronous(client)
    if (scope := current_scope()) is not None:
        request.task = f"{scope.label} on {scope.worker.address}"

    async def hand_over(kept: list[object]) -> None:
        """``kept`` keeps the call and the futures alive while the scheduler takes them over."""
        try:
            await watcher.find(messages.Detach(vars(request)))
        except BaseException:
            if channel := open_channel_of(client):
                channel.send(messages.CancelJob(request.id, None))
            raise
        finally:
            kept.clear()

    sending = job.send(partial(hand_over, [call, futures]))
    if not clients.is_asynchronous(client):
        try:
            block(sending._when_done)
        except BaseException:
            if not sending.cancel():  # The caller gets no handle, so there must be no job.
                job.cancel()
            raise
        sending.result()
    if display is not None:
        contextvars.copy_context().run(clients.start, client, partial(job._show, display))
    return job


def _read_piece(message: messages.ReadPiece) -> memoryview:
    if (piece := pieces.by_id.get(message.piece)) is None:
        raise GangError("the job was withdrawn")
    return piece.block.read(message.start, message.end)


Channel.answerers[messages.ReadPiece] = _read_piece
