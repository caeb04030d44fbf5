"""What connects a rank's thread with its peers.

Ranks *meet* at the scheduler, which can therefore see who waits for whom. Small values ride along.
Large ones are *offered*, and the peers *pull* them from worker to worker, on Dask's own comms.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dask_gang._channel.bridge import Work
from dask_gang._channel.stream import Problem, to_error
from dask_gang._channel.worker import Agent
from dask_gang._errors import WorkerLostError

T = TypeVar("T")

#: A pickle and its out-of-band buffers.
Frames = Sequence[Any]


class Link:
    def __init__(self, agent: Agent, run: str, index: int, members: Sequence[str]) -> None:
        self.run = run
        self.index = index
        self.members = members
        self.worker = agent.worker
        self.stream = agent.stream
        self.offers: dict[int, Frames] = {}
        #: Why the rank was cancelled.
        self.problem: Problem | None = None
        #: Run when the rank's function has ended and its error, if any, is reported.
        self.cleanups: list[Callable[[], object]] = []
        self._loop = agent.loop
        self._lock = threading.Lock()
        self._waits: set[concurrent.futures.Future[Any]] = set()
        self._meeting: concurrent.futures.Future[Sequence[Any]] | None = None

    # On the rank's thread

    def check(self) -> None:
        if self.problem is not None:
            raise to_error(self.problem)

    def meet(self, call: str, value: Any) -> Sequence[Any]:
        """Wait until every rank has made this call, and return the plain ``value`` of each."""
        self.check()
        self._meeting = concurrent.futures.Future()
        self.stream.send("meet", run=self.run, index=self.index, call=call, value=value)
        return self._result(self._meeting)

    def pull(self, indexes: Sequence[int], part: int) -> list[Frames]:
        async def pull_all() -> list[Frames]:
            return await asyncio.gather(*(self._pull(index, part) for index in indexes))

        return self.wait(pull_all)

    def wait(self, work: Work[T]) -> T:
        """Run ``work`` on the worker's loop. It ends early if the rank is cancelled."""
        self.check()
        return self._result(asyncio.run_coroutine_threadsafe(work(), self._loop))

    def clean_up(self) -> None:
        while self.cleanups:
            self.cleanups.pop()()

    def _result(self, future: concurrent.futures.Future[T]) -> T:
        with self._lock:
            self._waits.add(future)
            if self.problem is not None:
                future.cancel()
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise to_error(self.problem or ("WorkerLostError", "the worker is closing")) from None
        finally:
            with self._lock:
                self._waits.discard(future)

    # On the worker's loop

    def met(self, values: Sequence[Any]) -> None:
        if self._meeting is not None and self._meeting.set_running_or_notify_cancel():
            self._meeting.set_result(values)

    def cancel(self, problem: Problem) -> None:
        with self._lock:
            self.problem = self.problem or problem
            for future in self._waits:
                future.cancel()

    async def _pull(self, index: int, part: int) -> Frames:
        if index == self.index:
            return self.offers[part]
        peer = f"rank {index} on {self.members[index]}"
        try:
            frames: Frames | None = await self.worker.rpc(self.members[index]).gang_pull(
                run=self.run, part=part
            )
        except OSError as error:
            raise WorkerLostError(f"cannot reach {peer}: {error}") from error
        if frames is None:
            # The peer has failed, and the cancellation is on its way.
            await self._loop.create_future()
        assert frames is not None
        return frames
