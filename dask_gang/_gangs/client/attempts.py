"""Runs a function on one gang after another, until it succeeds or may be tried no more."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client

from dask_gang._channel.client import channel_of
from dask_gang._channel.messages import handles
from dask_gang._data.rows import RowsError
from dask_gang._errors import (
    GangError,
    LeaseLostError,
    PreemptedError,
    WaitTimeoutError,
    WorkerLostError,
)
from dask_gang._gangs import messages
from dask_gang._gangs.client.gang import Gang
from dask_gang._gangs.client.run import RunLease
from dask_gang._hosting.call import Call
from dask_gang._leases.client import ClientLease
from dask_gang._reports.progress import Progress
from dask_gang._runtime import payload, settings
from dask_gang._text import plural, printable

logger = logging.getLogger("dask_gang")


class Attempts:
    """``show`` is told what it is doing, in words."""

    def __init__(
        self,
        gang: Gang,
        call: Call,
        retries: int,
        progress: Progress,
        show: Callable[[str], object],
    ) -> None:
        self._gang = gang
        self._client = gang._find_client()
        self._request = gang._request
        self._call = call
        self._retries = retries
        self._progress = progress
        self._show = show
        self._grow_after = None if self._request.min_size is None else settings.GROW_AFTER.get()
        #: The run of the present attempt, once it has its workers.
        self._run: RunLease | None = None

    async def run(self) -> list[Any]:
        failures = 0
        last: Exception | None = None
        while True:
            try:
                await self._reserve(last)
                return await self._run_once()
            except Exception as error:
                if error is last or isinstance(error, _NotBackError):
                    raise
                last, text = error, printable(payload.describe_error(error).partition("\n")[0])
                if self._was_asked_to_stop():
                    logger.info("A gang queues again, after %s", text)
                elif failures < self._retries and self._may_retry(error):
                    failures += 1
                    logger.warning(
                        "Retry %d of %d of a gang, after %s", failures, self._retries, text
                    )
                else:
                    raise

    async def _reserve(self, last: Exception | None) -> None:
        self._show("waits for workers")
        previous, self._run = self._run, None
        self._gang._lease = None  # Its preemption must not excuse an error of this attempt.
        if last is not None:
            await self._prepare_again(previous, last)
        try:
            await self._gang._acquire(inputs=self._call.inputs.values())
        except RowsError:
            raise
        except ValueError as error:
            # A retry names a worker that is gone: the loss is the cause.
            raise (last or error) from None
        may_stop = self._request.preemptible or self._request.min_size is not None
        await self._gang._check_data(may_repeat=may_stop or self._retries > 0)

    async def _prepare_again(self, previous: RunLease | None, last: Exception) -> None:
        gang, request = self._gang, self._request
        if request.min_size is not None and previous is not None:
            # Or it would start on the first few workers whose ranks have stopped.
            await (await channel_of(self._client)).ask(messages.AwaitDrained(previous.id))
        if request.workers is not None:
            found = tuple(await self._named_workers(request.workers, last))
            gang._request = replace(
                request, workers=found or request.workers, wanted=request.workers
            )
        elif gang.workers and request.min_size is None:
            # "All present workers" may be fewer just now.
            gang._request = replace(request, size=len(gang.workers))

    async def _named_workers(self, workers: Sequence[str | int], last: Exception) -> Sequence[str]:
        """The addresses of those that are here, once they are enough."""
        request, lease = self._request, _Comeback(self._client)
        if lease.block.gang is not None:
            return ()  # The enclosing gang does not outlive any of its members.
        count = request.min_size or request.size or len(self._gang.workers or workers)
        # Nothing says that an address will ever be used again, so that wait needs a limit.
        by_address = all(":" in str(worker) for worker in workers)
        timeout = (
            0 if request.fail_fast or (by_address and not request.timeout) else request.timeout
        )
        message = messages.AwaitWorkers(workers, count, name=request.name, timeout=timeout)
        try:
            return await lease.wait(message)
        except WaitTimeoutError as error:
            if timeout == 0:
                raise last from None
            raise _NotBackError(f"{last}. Then {error}") from last

    async def _run_once(self) -> list[Any]:
        gang, progress = self._gang, self._progress
        try:
            await progress.off_loop(progress.begin)
            attempt = f" in attempt {progress.attempt}" if progress.attempt else ""
            self._show(f"runs on {plural(len(gang.workers), 'worker')}{attempt}")
            self._run = gang._new_run(progress)
            self._run.grow_after = self._grow_after
            return await gang._run(self._run, self._call)
        finally:
            # Ranks that have not stopped keep their workers, under the run's sub-lease.
            await gang._release()

    def _was_asked_to_stop(self) -> bool:
        """Whether the attempt has made room, for more workers or for a more urgent gang."""
        lease = self._gang._lease
        if lease is not None and isinstance(lease.error, PreemptedError):
            # A request in a gang is also refused like this once that gang has been preempted.
            return lease.token is not None or lease.block.gang is None
        return self._run is not None and self._run.is_growing

    def _may_retry(self, error: Exception) -> bool:
        has_run = self._run is not None and not isinstance(error, LeaseLostError)
        return has_run or isinstance(error, WorkerLostError)


class _NotBackError(WorkerLostError, WaitTimeoutError):
    """A worker that was asked for by name was lost, and did not come back in time."""


class _Comeback(ClientLease):
    """A request that is never granted. It stands in the queue while named workers are away."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, "gang")
        self._found: Sequence[str] = ()

    async def wait(self, request: messages.AwaitWorkers) -> Sequence[str]:
        try:
            await self.acquire(request)
        except GangError:
            if not self._found:
                raise
        return self._found

    @handles(messages.WorkersFound)
    def _on_found(self, message: messages.WorkersFound) -> None:
        self._found = message.addresses
        self.finish()
