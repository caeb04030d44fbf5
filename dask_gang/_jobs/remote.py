"""The handle of a detached job or of another client's job, and the `Watcher` that updates it."""

from __future__ import annotations

import asyncio
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from distributed import Client

from dask_gang._channel.client import Channel, ask_scheduler, channel_of, open_channel_of
from dask_gang._channel.messages import Ended, Question, Receiver, handles
from dask_gang._dask.client import runs_on
from dask_gang._display.report import Report
from dask_gang._errors import GangError
from dask_gang._jobs import messages, store
from dask_gang._jobs.fetching import ReportCopy, read_outcome
from dask_gang._jobs.handle import Job, failed_with
from dask_gang._jobs.record import Attempt, JobRecord, State
from dask_gang._leases.messages import Warn
from dask_gang._reports import view
from dask_gang._reports.callbacks import Callbacks
from dask_gang._reports.progress import Progress, load_stored
from dask_gang._runtime import clients
from dask_gang._runtime.future import Future, Work
from dask_gang._runtime.loops import Callback, running_loop
from dask_gang._runtime.waiting import until
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

T = TypeVar("T")

#: Stands in as the future's result while the real result is still on the scheduler's disk.
_UNREAD = object()
#: The pauses, in seconds, between two fetches of new reports and between two tries to reconnect.
_PAUSE, _RECONNECTING = 0.05, 0.5


class RemoteJob(Job[Any]):
    """A handle that fetches reports and results only on demand, so that `jobs()` stays cheap."""

    def __init__(
        self, watcher: Watcher, record: JobRecord, callbacks: Callbacks | None = None
    ) -> None:
        super().__init__(watcher.client, record.id, record.name, record.detached)
        self._watcher = watcher
        self._record = record
        self._progress = Progress(callbacks)
        self._copy = ReportCopy(self.id, self._progress)
        #: ``follows_reports`` fetches reports as they come, and ``is_wanted`` the outcome as soon
        #: as there is one. An asynchronous caller needs both, since a plain method cannot fetch for
        #: it.
        self.follows_reports = callbacks is not None
        self.is_wanted = False
        self._sending: Future[None] | None = None
        self._fetched: tuple[Any, Exception | None] | None = None
        self._report_error: GangError | None = None
        self._has_all_reports = False
        if callbacks is not None:
            watcher.keep(self)

    @property
    def state(self) -> State:
        return "cancelled" if self.cancelled() and not self._record.ended else self._record.state

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._record.attempts)

    @property
    def reports(self) -> list[dict[str, Any]]:
        self._check_detached("reports")
        if self._may_block() and not self._has_all_reports:
            clients.call_sync(self._client, self.fetch_reports)
        if self._report_error is not None:
            raise self._report_error
        return list(self._progress.reports)

    def result(self, timeout: float | None = None) -> Any:
        clients.require_pickle(self._client, f"the results of {self.id}")
        if (value := super().result(timeout)) is _UNREAD:
            value, error = self._read_now()
            if error is not None:
                raise error
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := super().exception(timeout)) is not None or super().result(0) is not _UNREAD:
            return error
        # concurrent.futures.wait calls this with the future's lock held. The client's event loop
        # may need that lock, so fetching now would deadlock.
        is_locked = self._condition._is_owned()  # type: ignore[attr-defined]
        if self._fetched is not None or (self._may_block() and not is_locked):
            return self._read_now()[1]
        return None if self.state == "done" else GangError(self._record.error)

    def cancel(self) -> bool:
        if self.done():
            return self.cancelled()
        if self._may_block():
            clients.call_sync(self._client, self._stop)
            return self._record.state == "cancelled" and super().cancel()
        self._watcher.before_closing(self._stop, f"the cancellation of {self.id}")
        return super().cancel()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self.follows_reports = True  # ``fn`` runs on the client's loop, so it cannot fetch reports.
        self._watcher.keep(self)
        super().add_done_callback(fn)

    def send(self, work: Work[None]) -> Future[None]:
        """Start ``work``, which hands the job to the scheduler. If that raises, the job fails."""
        is_async = clients.is_asynchronous(self._client)

        async def send() -> None:
            try:
                await work()
            except Exception as error:
                if is_async:  # An asynchronous caller may never look at the handle again.
                    logger.error("%s was not submitted: %s", self.id, printable(error))
                self._record.state = "failed"
                self._settle(error=error)
                raise

        self._sending = self._watcher.before_closing(send, f"the hand-over of {self.id}")
        return self._sending

    # On the client's loop

    def update(self, record: JobRecord) -> None:
        if self._record.ended is not None:
            return
        self._record = record
        if record.ended is None:
            return
        if self.follows_reports or self._needs_outcome():
            self._watcher.background.start(self._fetch_outcome())
        else:
            self.end_unread()

    def end_unread(self) -> None:
        """Complete the future without fetching the result, which `result` then does."""
        self._end(_UNREAD, None)

    def when_ended(self, callback: Callback) -> Callback:
        """Call back when the job ends, without fetching its result."""
        return super()._when_done(callback)

    def lose(self, why: str, may_go_on: bool = True) -> None:
        """Fail the future because no more news of the job will come, for the reason ``why``."""
        if self._record.ended is None:
            advice = f". It may go on: see get_job({self.id!r})" * (may_go_on and self.detached)
            self._settle(error=GangError(f"the end of {self.id} cannot be seen, as {why}{advice}"))
            self._watcher.kept.discard(self)

    async def follow(self) -> None:
        """Fetch now what an asynchronous caller may read."""
        self.follows_reports = True
        # ``has_reports`` may be out of date while the job runs, and its news may have been missed.
        if self._record.has_reports or self._record.state == "running":
            await self.fetch_reports()
        if self.is_wanted and self._record.state in ("done", "failed"):
            await self._read()

    async def fetch_reports(self) -> None:
        await self._arrival()
        has_ended = self._record.ended is not None
        try:
            if self.detached and (self._record.has_reports or not has_ended):
                await self._copy.update(await self._watcher.listen())
            self._report_error, self._has_all_reports = None, has_ended
        except GangError as error:
            self._report_error = error

    async def _fetch_outcome(self) -> None:
        value, error = _UNREAD, None
        try:
            if self.follows_reports:
                await self.fetch_reports()
                await self._progress.catch_up()
            if self._record.state != "cancelled" and self._needs_outcome():
                value, error = await self._read()
        except (GangError, ValueError):
            pass  # `result` tries again, and raises.
        finally:
            self._end(value, error)

    def _needs_outcome(self) -> bool:
        """Whether to fetch the result before the future completes.

        Callbacks and waiters need that, since nothing can be waited for on the client's loop.
        """
        return self.is_wanted or bool(self._waiters) or self in self._watcher.kept

    def _end(self, value: Any, error: Exception | None) -> None:
        if self._record.state == "cancelled":
            Future.cancel(self)
        self._settle(value, error)
        self._watcher.kept.discard(self)

    async def _read(self) -> tuple[Any, Exception | None]:
        if self._fetched is None:
            self._fetched = await read_outcome(await channel_of(self._client), self._record)
        return self._fetched

    async def _stop(self) -> None:
        await self._arrival()
        await self._watcher.find(messages.StopJob(self.id))

    async def _arrival(self) -> None:
        if self._sending is not None:
            await until(self._sending._when_done)
            self._sending.result()

    # On any thread

    async def _outcome(self) -> Any:
        """Await the result. Cancelling this wait does not cancel the job."""
        clients.require_pickle(self._client, f"the results of {self.id}")
        await until(self._when_done)
        if self.cancelled():
            raise asyncio.CancelledError
        if Future.result(self) is _UNREAD:
            await clients.call_async(self._client, self._read)
        return self.result()

    def _when_done(self, callback: Callback) -> Callback:
        self._watcher.keep(self)
        return super()._when_done(callback)

    def _may_block(self) -> bool:
        return not clients.is_asynchronous(self._client) and not runs_on(
            self._client, running_loop()
        )

    def _read_now(self) -> tuple[Any, Exception | None]:
        if self._fetched is None and runs_on(self._client, running_loop()):
            raise TypeError(f"the result of {self.id} is still on the scheduler: use 'await'")
        return self._fetched or clients.call_sync(self._client, self._read)

    def _check_detached(self, what: str) -> None:
        if not self.detached:
            raise GangError(f"{self.id} is not detached, so only its own client has its {what}")

    def _load(self, best: bool, every: bool) -> Any:
        self._check_detached("checkpoints")
        clients.require_pickle(self._client, f"the checkpoints of {self.id}")

        def ask(question: Question[T]) -> T:
            async def on_loop() -> T:
                await self._arrival()
                return await (await channel_of(self._client)).ask(question)

            return clients.call_sync(self._client, on_loop)

        def load() -> Any:
            if self._record.path is None:
                return load_stored(store.SchedulerStore(ask, self.id), best=best, every=every)
            keeping = messages.Keeping(*ask(messages.GetKeeping(self.id)))
            where = store.shared_store(keeping, "this machine")
            return load_stored(where, best=best, every=every)

        return asyncio.to_thread(load) if clients.is_asynchronous(self._client) else load()

    def _view(self, height: int = 24) -> Report:
        record = self._record
        if self.detached and not self.follows_reports and self._may_block():
            with suppress(GangError, ValueError):  # Stale reports are better than no display.
                clients.call_sync(self._client, self.fetch_reports)
                self.follows_reports = True
        outcome = {"done": "has finished", "failed": failed_with(record.error or "an error")}
        noun = "Driver" if record.kind == "driver" else "Job"
        title = self._title(outcome.get(record.state), noun)
        return view.build(title, self._progress, height, self._page())


class Watcher(Receiver):
    """Keeps one client's job handles up to date, also across a restart of the scheduler."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._attachment = clients.attachment_of(client)
        self.background = self._attachment.background
        self.jobs: weakref.WeakValueDictionary[str, Job[Any]] = weakref.WeakValueDictionary()
        #: Strong references to the handles that are waited for, perhaps only by a callback.
        self.kept: set[RemoteJob] = set()
        self._sendings: set[Future[None]] = set()
        #: A `JobChanged` can be handled before the answer that was sent ahead of it. So while
        #: ``_asking`` questions are open, ``_news`` keeps the newer records.
        self._asking = 0
        self._news: dict[str, JobRecord] = {}
        self._attachment.teardown.callback(self._close)

    def keep(self, job: RemoteJob) -> None:
        if not job.done():
            self.kept.add(job)

    def before_closing(self, work: Work[None], what: str) -> Future[None]:
        """Start work that the client's ``close`` and the next question about jobs wait for."""
        self._sendings.add(future := self._attachment.before_closing(work, what))
        future.add_done_callback(self._sendings.discard)
        return future

    async def settle(self) -> None:
        for future in list(self._sendings):
            await until(future._when_done)

    async def listen(self) -> Channel:
        channel = await channel_of(self.client)
        channel.listeners[messages.WATCHER] = self.receive
        return channel

    async def find(self, question: Question[messages.Record]) -> Job[Any]:
        with self._keeping_news():
            if isinstance(question, messages.FindJob):
                return self._adopt(await self._ask(question))
            return self._adopt(await (await self.listen()).ask(question))

    async def page(self, before: str | None) -> Sequence[Job[Any]]:
        with self._keeping_news():
            return [self._adopt(row[0]) for row in await self._ask(messages.ListJobs(before))]

    async def _ask(self, question: Question[T]) -> T:
        return await ask_scheduler(self.client, question, self.listen)

    @contextmanager
    def _keeping_news(self) -> Iterator[None]:
        self._asking += 1
        try:
            yield
        finally:
            self._asking -= 1
            if not self._asking:
                self._news = {}

    def _adopt(self, fields: messages.Record) -> Job[Any]:
        """Return the one handle of the job with this record, making or updating it."""
        record = JobRecord.unpack(fields)
        record = record if record.ended else self._news.get(record.id, record)
        if (job := self.jobs.get(record.id)) is None:
            job = self.jobs[record.id] = new = RemoteJob(self, record)
            if record.ended is not None:
                new.end_unread()
        elif isinstance(job, RemoteJob):
            job.update(record)
        return job

    def _unfinished(self) -> list[RemoteJob]:
        return [job for job in self.jobs.values() if isinstance(job, RemoteJob) and not job.done()]

    @handles(messages.JobChanged)
    def _on_changed(self, message: messages.JobChanged) -> None:
        record = JobRecord.unpack(message.record)
        if self._asking:
            self._news[record.id] = record
        if isinstance(job := self.jobs.get(record.id), RemoteJob):
            job.update(record)

    @handles(messages.JobReported)
    def _on_reported(self, message: messages.JobReported) -> None:
        async def fetch(job: RemoteJob) -> None:
            await asyncio.sleep(_PAUSE)
            with suppress(ValueError):  # The scheduler has forgotten the job, which has ended.
                await job.fetch_reports()

        if isinstance(job := self.jobs.get(message.job), RemoteJob) and job.follows_reports:
            self.background.start(fetch(job))

    @handles(Warn)
    def _on_warn(self, message: Warn) -> None:
        with suppress(UserWarning):  # Warnings as errors must not break the watcher.
            warnings.warn(message.text, UserWarning, stacklevel=1)

    @handles(Ended)
    def _on_lost(self, message: Ended) -> None:
        if _watchers.get(self.client) is self:
            self._news = {}
            self.background.start(self._find_again(message.problem[1]))

    async def _find_again(self, why: str) -> None:
        """Subscribe to each unfinished job again, once the client has reconnected.

        Dask's client tries the same address for a while and then closes, which ends this loop.
        """
        for job in self._unfinished():
            while not job.done() and _watchers.get(self.client) is self:
                try:
                    await asyncio.sleep(0 if open_channel_of(self.client) else _RECONNECTING)
                    await self.find(messages.FindJob(job.id))
                    if job.follows_reports:
                        await job.fetch_reports()
                    break
                except ValueError:
                    job.lose(f"{why}, and the present one does not know it", may_go_on=False)
                    break
                except GangError:
                    continue

    def _close(self) -> None:
        del _watchers[self.client]
        for job in self._unfinished():
            job.lose(self.background.closed)


_watchers: dict[Client, Watcher] = {}
_lock = threading.Lock()


def watcher_of(client: Client) -> Watcher:
    with _lock:
        if client not in _watchers:
            _watchers[client] = Watcher(client)
        return _watchers[client]
