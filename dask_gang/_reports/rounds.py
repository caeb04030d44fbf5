"""Carries the rounds of a Dask fit of XGBoost or LightGBM to the process that called it.

Every worker waits for the answer to each round, so that they all stop after the same one.
"""

from __future__ import annotations

import asyncio
import contextvars
import json
import pickle
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from distributed import get_worker

from dask_gang._channel.client import Channel
from dask_gang._channel.messages import Ended, Receiver, handles
from dask_gang._channel.worker import Agent, nearest_agent
from dask_gang._errors import GangError
from dask_gang._reports import messages, transfer
from dask_gang._reports.scores import Score, combine
from dask_gang._reports.values import summarize
from dask_gang._runtime import clients
from dask_gang._runtime.future import Work
from dask_gang._runtime.waiting import block_thread
from dask_gang._values import payload
from dask_gang._values.client import Transfers
from dask_gang._values.messages import Collect

T = TypeVar("T")

#: The answer to a round is `_STOP`, `_GO_ON` with the report after it, or a pickled error.
_STOP, _GO_ON = b"stop", b"go on "


class Place(NamedTuple):
    """One of the ``size`` workers of a fit."""

    rank: int
    size: int


def run_on_agent(agent: Agent, work: Work[T]) -> T:
    """Wait for a coroutine on the agent's loop. Unlike with `Future.result`, the slot is kept."""
    future = contextvars.Context().run(agent.background.submit, work)
    block_thread(future._when_done)
    return future.result()


def send_round(
    route: tuple[str, str], place: Place, round: int, scores: Sequence[Score], checkpoint: Any
) -> dict[str, Any] | None:
    """Report a worker's round. Return the metrics over all workers, or None if it has to stop."""
    if (agent := nearest_agent(get_worker())) is None:
        raise GangError("this worker no longer has the dask-gang plugin")
    courier = transfer.Courier(agent, route[0], partial(run_on_agent, agent))
    sent = None if checkpoint is None else courier.send(transfer.dump(checkpoint))
    outcome = courier.ask(messages.EndRound(*route, *place, round, scores, sent))
    if outcome == _STOP:
        return None
    if not outcome.startswith(_GO_ON):
        raise payload.load_error(outcome)
    return dict(json.loads(outcome.removeprefix(_GO_ON)))


class Relay(Receiver):
    """Until `close`, the relay calls ``report(metrics, checkpoint)`` on a thread for each round."""

    def __init__(
        self, channel: Channel, id: str, report: Callable[[dict[str, Any], Any], object]
    ) -> None:
        clients.require_pickle(channel.client, "the checkpoints of a fit")
        self._channel = channel
        self._id = id
        self._report = report
        self._transfers = Transfers(channel.client)
        self._rounds = 0
        self._arrived: list[messages.EndRound] = []
        self._checkpoint: bytes | memoryview | None = None
        self._outcome: asyncio.Future[bytes | None] | None = None
        channel.listeners[id] = self.receive

    def close(self) -> None:
        """Workers that wait for a lost peer's round raise, and so are free again."""
        self._channel.listeners.pop(self._id, None)
        self._transfers.close()
        if self._outcome is not None:
            self._outcome.set_result(None)
            self._outcome = None

    @handles(Ended)
    def _on_ended(self, message: Ended) -> None:
        self.close()

    @handles(Collect)
    def _on_collect(self, message: Collect) -> Awaitable[bool]:
        return self._transfers.collect(message)

    @handles(messages.EndRound)
    async def _on_end_round(self, message: messages.EndRound) -> bytes | None:
        if message.checkpoint is not None and self._id in self._channel.listeners:
            self._checkpoint = await transfer.receive(self._transfers, message.checkpoint)
        if self._id not in self._channel.listeners:
            return None
        outcome = self._outcome = self._outcome or asyncio.get_running_loop().create_future()
        self._arrived.append(message)
        if len(self._arrived) == message.size:
            arrived, self._arrived, self._outcome = self._arrived, [], None
            arrived.sort(key=lambda one: one.rank)
            metrics = {"round": message.round, **combine(one.scores for one in arrived)}
            self._rounds += 1
            shown = messages.Reports(
                self._id, message.lease, 0, (), self._rounds, summarize(metrics)
            )
            self._channel.send(shown)  # No worker knows the metrics that ``status()`` is to show.
            outcome.set_result(await asyncio.to_thread(self._take, metrics))
        return await asyncio.shield(outcome)

    def _take(self, metrics: dict[str, Any]) -> bytes:
        data, self._checkpoint = self._checkpoint, None
        try:
            self._report(metrics, None if data is None else pickle.loads(data))
        except Exception as error:
            return payload.dump_error(error)
        except BaseException:
            return _STOP  # A trial ends with a BaseException, which trainers cannot pass on.
        return _GO_ON + json.dumps(metrics).encode()
