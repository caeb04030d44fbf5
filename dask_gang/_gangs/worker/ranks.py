"""Runs ranks on threads of their own, so that they need no free slot of the worker."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed.protocol import to_serialize

from dask_gang._channel import payload
from dask_gang._channel.scope import Block, Scope
from dask_gang._channel.stream import Problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.worker import fetch
from dask_gang._dask.wrapping import handling
from dask_gang._errors import GangError
from dask_gang._gangs.worker.link import Link
from dask_gang._gangs.worker.rank import Rank

logger = logging.getLogger("dask_gang")


class RankService(WorkerService):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._links: dict[str, Link] = {}
        agent.handlers.update(rank_start=self._start, rank_cancel=self._cancel, rank_met=self._met)
        agent.teardown.enter_context(handling(self.worker.handlers, "gang_pull", self._pull))

    def _start(
        self, run: str, index: int, members: Sequence[str], label: str, gang: str | None, **job: Any
    ) -> None:
        link = self._links[run] = Link(self.agent, run, index, members)
        thread = threading.Thread(
            target=contextvars.Context().run,
            args=(self._host, link, Scope(self.worker, label), gang, job),
            name=f"dask-gang-rank-{index}",
            daemon=True,
        )
        try:
            thread.start()
        except RuntimeError as error:
            link.stream.send("rank_failed", run=run, index=index, **_describe(error))
            self._stopped(link, None)

    def _host(self, link: Link, scope: Scope, gang: str | None, job: dict[str, Any]) -> None:
        # The run lends its workers as a gang does, so the rank's own requests do not wait for it.
        scope.enter(Block(link.run, link.run, outer=Block(gang, gang)))
        result = None
        try:
            result = self._call(link, scope.label, **job)
        except BaseException as error:
            # Before the clean-up wakes the peers, whose errors must not come first.
            report = {"run": link.run, "index": link.index, **_describe(error)}
            with suppress(GangError):
                link.wait(lambda: link.stream.ask("rank_failed", **report))
            traceback.clear_frames(error.__traceback__)
        try:
            link.clean_up()
        except Exception:
            logger.exception("The clean-up after %s failed", scope.label)
        scope.end()
        with suppress(RuntimeError):  # The worker's loop has closed.
            self.agent.loop.call_soon_threadsafe(self._stopped, link, result)

    def _call(
        self,
        link: Link,
        label: str,
        job: bytes,
        keys: Sequence[Key],
        parts: Sequence[Sequence[Key]],
        zipped: bool,
        attempt: int,
    ) -> bytes:
        wanted = {*keys, *(key for part in parts for key in part)}
        values = link.wait(lambda: self._gather(link, wanted)) if wanted else {}
        fn, args, kwargs = payload.load(job, values)
        own = [tuple(values[key] for key in part) if zipped else values[part[0]] for part in parts]
        link.check()
        result = fn(Rank(link, attempt, own), *args, **kwargs)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return payload.dump(result, f"the result of {label}")

    async def _gather(self, link: Link, keys: set[Key]) -> dict[Key, Any]:
        values: dict[Key, Any] = {}
        delay = 0.0
        while True:
            data = self.worker.data
            values.update({key: data[key] for key in keys - values.keys() if key in data})
            missing = list(keys - values.keys())
            if not missing:
                break
            await asyncio.sleep(delay)  # A lost value is being computed again.
            delay = min(2 * delay + 0.01, 0.5)
            holders = await link.stream.ask("locate", run=link.run, index=link.index, keys=missing)
            who_has = {key: where for key, where in zip(missing, holders, strict=True) if where}
            values.update(await fetch(self.worker, who_has))
        if delay:  # It waits no longer.
            link.stream.send("locate", run=link.run, index=link.index, keys=[])
        return values

    def _stopped(self, link: Link, result: bytes | None) -> None:
        del self._links[link.run]
        link.cancel(("GangError", "this rank has returned"))
        link.stream.send("rank_stopped", run=link.run, index=link.index, result=result)

    def _cancel(self, run: str, problem: Problem) -> None:
        if (link := self._links.get(run)) is not None:
            link.cancel(problem)

    def _met(self, run: str, values: Sequence[Any]) -> None:
        if (link := self._links.get(run)) is not None:
            link.met(values)

    def _pull(self, run: str, part: int) -> Any:
        link = self._links.get(run)
        frames = None if link is None else link.offers.get(part)
        return None if frames is None else [to_serialize(frame) for frame in frames]

    def disconnected(self, problem: Problem) -> None:
        for link in self._links.values():
            link.cancel(problem)

    def busy(self) -> bool:
        return bool(self._links)


def _describe(error: BaseException) -> dict[str, Any]:
    return {"error": payload.dump_error(error), "text": payload.describe_error(error)[:1000]}
