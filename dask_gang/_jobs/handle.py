"""`Job`, the base class of the handles of attached and detached jobs."""

from __future__ import annotations

import contextvars
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, TypeVar, cast

from distributed import Client

from dask_gang import _arguments
from dask_gang._channel.client import channel_of, open_channel_of
from dask_gang._display.live import Display, Notebook, open_display, showing
from dask_gang._display.report import Report
from dask_gang._jobs import messages
from dask_gang._jobs.record import Attempt, State
from dask_gang._runtime import clients
from dask_gang._runtime.clients import Later
from dask_gang._runtime.future import Future
from dask_gang._runtime.waiting import until
from dask_gang._text import clip, plural, printable

T = TypeVar("T")


class Job(Future[T]):
    """What `submit_gang`, `submit_driver` and `get_job` return: a standard future of its result.

    It can also be awaited, and cancelled while it runs.

    Attributes
    ----------
    id
        The job's id, which is the same in all attempts and in `status`.
    name
        The name that it was given, or None.
    detached
        Whether it outlives its client.

    Notes
    -----
    Any client can read the `state`, `attempts` and `logs` of any job, and cancel it. Another client
    gets the result, reports and checkpoints only of a detached job. For other jobs it gets a
    `GangError`, with the error's text if the job has failed. A client that reconnects to a
    restarted scheduler in time keeps its handles.

    ``add_done_callback`` calls back on the client's loop, so use `on_done` for a callback that
    reads logs or checkpoints.
    """

    def __init__(self, client: Client, id: str, name: str | None, detached: bool) -> None:
        super().__init__()
        self.id, self.name, self.detached = id, name, detached
        self._client = client

    @property
    def state(self) -> State:
        """One of "waiting", "running", "done", "failed" and "cancelled".

        A job is "waiting" before its first attempt, and between two attempts.
        """
        raise NotImplementedError

    @property
    def attempts(self) -> list[Attempt]:
        """One entry for each start of the ranks, with ``workers``, ``start``, ``end`` and
        ``reason``.

        The times are Unix times. The reason is None while the attempt runs, and after a success.
        """
        raise NotImplementedError

    @property
    def reports(self) -> list[dict[str, Any]]:
        """The metrics that rank 0 has reported so far, in order."""
        raise NotImplementedError

    @property
    def checkpoint(self) -> Any:
        """A copy of the latest checkpoint, or None. If several ranks gave one, the first rank's.

        For a detached job, an asynchronous client awaits this, `best_checkpoint`, `checkpoints` and
        `best_checkpoints`.
        """
        return self._load(best=False, every=False)

    @property
    def best_checkpoint(self) -> Any:
        """Like `checkpoint`, but the one whose report has the best ``metric``."""
        return self._load(best=True, every=False)

    @property
    def checkpoints(self) -> Sequence[Any]:
        """What each rank gave for the latest checkpoint, as in `Rank.checkpoints`."""
        return cast("Sequence[Any]", self._load(best=False, every=True))

    @property
    def best_checkpoints(self) -> Sequence[Any]:
        """Like `checkpoints`, but for the checkpoint whose report has the best ``metric``."""
        return cast("Sequence[Any]", self._load(best=True, every=True))

    def logs(self, *, follow: bool = False) -> Any:
        """All that the job has printed, as text. Each line begins with its time and its rank.

        With ``follow``, an iterator of the lines, which waits for more until the job has ended.
        An asynchronous client awaits the text, or uses ``async for``.

        Times are in UTC. A progress bar is one line with its last state, and colours are left out.
        A rank that prints faster than the scheduler can write waits for it. Beyond
        ``gang.jobs.max-log-size``, the first quarter and the end are kept. If a full disk loses
        lines, the log says how many.

        Of a rank on a thread, the log has what that thread writes to ``sys.stdout`` or
        ``sys.stderr``, also by way of ``logging``. The rest goes to the worker's log, since the
        worker's streams are shared by all its tasks.
        """
        if _arguments.flag(follow, "follow"):
            is_async = clients.is_asynchronous(self._client)
            return self._follow_async() if is_async else self._follow_sync()

        async def read() -> str:
            parts, offset, is_over = [], 0, False
            while not is_over:
                data, offset, is_over = await self._read_log(offset, follow=False)
                parts.append(data.decode(errors="replace"))
            return "".join(parts)

        return clients.call(self._client, read)

    def submitted(self) -> Later[None]:
        """Wait until the scheduler has the job. Only an asynchronous client needs this.

        Closing the client also waits until the scheduler has the job.
        """
        return cast("Later[None]", clients.call(self._client, self._arrival))

    def __repr__(self) -> str:
        name = "" if self.name is None else f" '{printable(self.name)}'"
        return f"<Job {self.id}{name}: {self.state}>"

    def _load(self, best: bool, every: bool) -> Any:
        raise NotImplementedError

    async def _arrival(self) -> None:
        """Wait until the scheduler has the job, so that it can answer questions about it."""
        raise NotImplementedError

    def _view(self, height: int = 24) -> Report:
        raise NotImplementedError

    async def _read_log(self, offset: int, follow: bool) -> messages.LogPart:
        await self._arrival()
        return await (await channel_of(self._client)).ask(messages.ReadLog(self.id, offset, follow))

    def _follow_sync(self) -> Iterator[str]:
        offset, is_over = 0, False
        while not is_over:
            data, offset, is_over = clients.call_sync(
                self._client,
                lambda: self._read_log(offset, follow=True),  # noqa: B023
            )
            yield from _lines(data)

    async def _follow_async(self) -> AsyncIterator[str]:
        offset, is_over = 0, False
        while not is_over:
            data, offset, is_over = await clients.call_async(
                self._client,
                lambda: self._read_log(offset, follow=True),  # noqa: B023
            )
            for line in _lines(data):
                yield line

    def _title(self, outcome: str | None, noun: str = "Gang") -> str:
        """The heading of the job's display. ``outcome`` says how the job has ended, if it has."""
        doing, attempts = outcome or "waits for workers", self.attempts
        if self.cancelled():
            doing = "was cancelled"
        elif outcome is None and self.state == "running":
            doing = f"runs on {plural(len(attempts[-1].workers), 'worker')}"
            doing += f" in attempt {len(attempts) - 1}" if attempts[1:] else ""
        return f"{noun} {doing}" if self.name is None else f"{noun} '{clip(self.name, 60)}' {doing}"

    def _page(self) -> str | None:
        channel = open_channel_of(self._client)
        return None if channel is None else channel.page(self.id)

    def _repr_html_(self) -> str:
        return self._view().html()

    def _ipython_display_(self) -> None:
        display = open_display(None)
        if not isinstance(display, Notebook):
            print(self._view().text())
            return
        display.draw(self._view())
        if not self.done():
            # Without this cell's context, updates count as output of whichever cell runs then.
            contextvars.Context().run(clients.start, self._client, lambda: self._show(display))

    async def _show(self, display: Display) -> None:
        with showing(display, self._view):
            await until(self._when_done)


def failed_with(error: str) -> str:
    return f"failed with {clip(error.partition(chr(10))[0], 200)}"


def _lines(data: bytes) -> list[str]:
    return data.decode(errors="replace").split("\n")[:-1]
