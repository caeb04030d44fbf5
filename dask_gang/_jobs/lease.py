"""The client's side of an attached job. Everything here runs on the client's event loop."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import Client

from dask_gang._channel.messages import Message, handles
from dask_gang._data.parts import Parts
from dask_gang._gangs.client.run import RanksLease
from dask_gang._hosting.call import Call
from dask_gang._jobs import messages
from dask_gang._jobs.record import Attempt
from dask_gang._reports.progress import Progress
from dask_gang._runtime.future import Work
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")


class JobLease(RanksLease):
    """To the client, a job is one run that is granted several times. The scheduler restarts it."""

    def __init__(
        self,
        client: Client,
        progress: Progress,
        request: messages.SubmitJob,
        call: Call,
        data: Parts,
    ) -> None:
        super().__init__(client, "job", progress)
        self.name = request.name
        self.attempts: list[Attempt] = []
        self.was_cancelled = False
        self._timeout, self._retries = request.timeout, request.retries
        self._unsent = [(request, call, data)]

    def take_work(self) -> Work[list[Any]]:
        """Return the coroutine function that submits the job and returns its results.

        Only that function refers to the call and the data, so they are freed when the job ends.
        """
        return partial(self._follow, *self._unsent.pop())

    async def _follow(self, request: messages.SubmitJob, call: Call, data: Parts) -> list[Any]:
        return await self.run(request, [*data.futures, *call.inputs.values()])

    def _withdrawal(self, failure: str | None) -> Message:
        return messages.CancelJob(self.id, failure)

    @handles(messages.CancelledByOther)
    def _on_cancelled(self, message: messages.CancelledByOther) -> None:
        self.was_cancelled = True

    @handles(messages.JobWaits)
    def _on_waits(self, message: messages.JobWaits) -> None:
        self.state = "waiting"
        self._expect_answer(self._timeout)

    @handles(messages.AttemptBegan)
    def _on_began(self, message: messages.AttemptBegan) -> None:
        self.begin_attempt()
        self.attempts.append(Attempt(list(message.workers), message.time))

    @handles(messages.AttemptEnded)
    def _on_attempt_ended(self, message: messages.AttemptEnded) -> None:
        self.attempts[-1] = replace(self.attempts[-1], end=message.time, reason=message.reason)

    @handles(messages.Retrying)
    def _on_retrying(self, message: messages.Retrying) -> None:
        text = printable(message.reason.partition("\n")[0])
        logger.warning("Retry %d of %d of a gang, after %s", message.count, self._retries, text)
