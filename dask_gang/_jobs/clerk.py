"""Commits the checkpoints of a detached job, as the client of an attached one does.

The scheduler cannot do that, because it unpickles no user data and may not reach the user's
storage. So the first member of each attempt has a *clerk*, which opens the job's run folder as a
new run would. Opening the folder locks out the clerks and ranks of earlier attempts.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Awaitable
from typing import Any

from dask_gang._channel.messages import Problem, handles, to_problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._errors import GangError
from dask_gang._jobs import messages, store
from dask_gang._jobs.disk import CHUNK
from dask_gang._jobs.dossier import OURS
from dask_gang._jobs.resuming import open_folder
from dask_gang._logs.writer import LogWriter
from dask_gang._reports import sealed
from dask_gang._reports.client import Inbox
from dask_gang._reports.messages import AboutRanks
from dask_gang._reports.progress import Progress, Ranking
from dask_gang._values import payload


class ClerkService(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: The open clerks, and those that are still opening, by the token of their attempt.
        self._clerks: dict[str, tuple[Progress, Inbox]] = {}
        self._openings: dict[str, asyncio.Task[object]] = {}

    @handles(messages.CheckFolder)
    async def _check(self, message: messages.CheckFolder) -> None:
        keeping = messages.Keeping(*message.keeping)
        await asyncio.to_thread(store.shared_store, keeping, f"worker {self.worker.address}")

    @handles(messages.OpenClerk)
    def _open(self, message: messages.OpenClerk) -> Awaitable[object]:
        opening = self._openings[message.id] = asyncio.create_task(self._take_folder(message))
        opening.add_done_callback(lambda _: self._openings.pop(message.id))
        return opening

    async def _take_folder(self, message: messages.OpenClerk) -> object:
        def fail(error: GangError) -> None:
            failed = messages.ClerkFailed(message.job, message.id, to_problem(error))
            self.agent.stream.send(failed)

        progress = await asyncio.to_thread(self._progress, message)
        self._clerks[message.id] = progress, Inbox(progress, None, fail, sealed.load_row)
        storage = payload.dump(progress.store, "storage_options"), progress.prefix
        return storage, progress.is_sharded, len(progress.reports)

    def _progress(self, message: messages.OpenClerk) -> Progress:
        keeping, log = messages.Keeping(*message.keeping), LogWriter(self.agent, message.job, OURS)
        if keeping.location is None:
            where: Any = store.SchedulerStore(
                store.asking_from(self.agent), message.job, message.id
            )
        else:
            where = pickle.loads(keeping.location)
        progress = Progress(None, where, Ranking(*keeping.ranking))
        progress.warn = lambda text: log.write(f"{text}\n", True)
        open_folder(progress, keeping.identity, keeping.resume, for_clerk=True)
        progress.begin()
        return progress

    @handles(messages.GetRows)
    def _rows(self, message: messages.GetRows) -> list[bytes]:
        rows, size = list[bytes](), 0
        reports = clerk[0].reports if (clerk := self._clerks.get(message.id)) else []
        for report in reports[message.start : message.start + 5000]:
            rows.append(pickle.dumps(report))
            if (size := size + len(rows[-1])) > CHUNK:
                break
        return rows

    @handles(messages.CloseClerk)
    async def _close(self, message: messages.CloseClerk) -> None:
        if opening := self._openings.get(message.id):
            # Otherwise its claim on the folder might land after the next attempt's.
            await asyncio.wait([opening])
        if clerk := self._clerks.pop(message.id, None):
            progress, inbox = clerk
            await inbox.settle()
            inbox.close()
            await asyncio.to_thread(progress.close)

    def _pass_on(self, message: AboutRanks) -> object:
        clerk = self._clerks.get(message.id)
        return None if clerk is None else clerk[1].receive(message)

    def disconnected(self, problem: Problem) -> None:
        self._clerks.clear()


ClerkService.handlers.update(dict.fromkeys(Inbox.handlers, ClerkService._pass_on.__name__))
