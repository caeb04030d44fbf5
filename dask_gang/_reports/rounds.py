"""Carries the rounds of a Dask fit of XGBoost or LightGBM to the process that called it.

Every worker waits for the answer to each round, so that they all stop after the same one. If that
round turns out to need a checkpoint, the answer is to send it again with one.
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
from dask_gang._runtime.loops import start_task
from dask_gang._runtime.waiting import block_thread
from dask_gang._values import payload
from dask_gang._values.client import Transfers
from dask_gang._values.messages import Collect

T = TypeVar("T")

#: A round's answer is `_STOP`, `_AGAIN`, `_GO_ON` with the report after it, or a pickled error.
_STOP, _AGAIN, _GO_ON = b"stop", b"again", b"go on "

#: Makes the checkpoint of a round that has given none. It returns None if there is none to be had.
Offer = Callable[[], Any]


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
    route: tuple[str, str],
    place: Place,
    round: int,
    scores: Sequence[Score],
    checkpoint: Any,
    offer: Offer | None,
) -> dict[str, Any] | None:
    """Report a worker's round. Return the metrics over all workers, or None if it has to stop."""
    if (agent := nearest_agent(get_worker())) is None:
        raise GangError("this worker no longer has the dask-gang plugin")
    courier = transfer.Courier(agent, route[0], partial(run_on_agent, agent))
    sent = None if checkpoint is None else courier.send(transfer.dump(checkpoint))
    outcome = courier.ask(messages.EndRound(*route, *place, round, scores, sent))
    if outcome == _AGAIN:
        return send_round(route, place, round, scores, offer and offer(), offer)
    if outcome == _STOP:
        return None
    if not outcome.startswith(_GO_ON):
        raise payload.load_error(outcome)
    return dict(json.loads(outcome.removeprefix(_GO_ON)))


class Relay(Receiver):
    """Until `close`, calls ``report(metrics, checkpoint, offer)`` on a thread for each round.

    Any thread may call ``offer`` while ``report`` runs.
    """

    def __init__(
        self, channel: Channel, id: str, report: Callable[[dict[str, Any], Any, Offer], object]
    ) -> None:
        clients.require_pickle(channel.client, "the checkpoints of a fit")
        self._channel = channel
        self._id = id
        self._report = report
        self._transfers = Transfers(channel.client)
        self._rounds = 0
        self._arrived: list[messages.EndRound] = []
        self._checkpoint: bytes | memoryview | None = None
        #: The answer for the workers in `_arrived`, and for those whose round is being reported.
        self._outcome: asyncio.Future[bytes | None] | None = None
        self._due: asyncio.Future[bytes | None] | None = None
        #: While workers send a round again: whether they all have, or False if it is given up.
        self._again: asyncio.Future[bool] | None = None
        channel.listeners[id] = self.receive

    def close(self) -> None:
        """Workers that wait for a lost peer's round raise, and so are free again."""
        self._channel.listeners.pop(self._id, None)
        self._transfers.close()
        if self._outcome is not None:
            self._outcome.set_result(None)
            self._outcome = None
        self._end_again(False)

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
            self._due = outcome
            if not self._end_again(True):
                start_task(outcome.get_loop(), self._answer(self._combine(arrived)))
        return await asyncio.shield(outcome)

    def _combine(self, arrived: list[messages.EndRound]) -> dict[str, Any]:
        arrived.sort(key=lambda one: one.rank)
        first = arrived[0]
        metrics = {"round": first.round, **combine(one.scores for one in arrived)}
        self._rounds += 1
        shown = messages.Reports(self._id, first.lease, 0, (), self._rounds, summarize(metrics))
        self._channel.send(shown)  # No worker knows the metrics that ``status()`` is to show.
        return metrics

    async def _answer(self, metrics: dict[str, Any]) -> None:
        answer = await asyncio.to_thread(self._take, metrics)
        self._end_again(False)  # If workers are yet to send their round again, it is reported anew.
        self._tell(answer)

    def _end_again(self, has_come: bool) -> bool:
        """End the wait for a round that is sent again. Return whether there was one."""
        if self._again is None or self._again.done():
            return False
        self._again.set_result(has_come)
        return True

    def _tell(self, answer: bytes) -> None:
        due, self._due = self._due, None
        if due is not None:
            due.set_result(answer)

    async def _ask_again(self) -> bool:
        if self._due is None or self._id not in self._channel.listeners:
            return False
        self._again = asyncio.get_running_loop().create_future()
        self._tell(_AGAIN)
        return await self._again

    def _fetch(self) -> Any:
        has_come = clients.call_sync(self._channel.client, self._ask_again)
        return self._load() if has_come else None

    def _load(self) -> Any:
        data, self._checkpoint = self._checkpoint, None
        return None if data is None else pickle.loads(data)

    def _take(self, metrics: dict[str, Any]) -> bytes:
        try:
            self._report(metrics, self._load(), self._fetch)
        except Exception as error:
            return payload.dump_error(error)
        except BaseException:
            return _STOP  # A trial ends with a BaseException, which trainers cannot pass on.
        return _GO_ON + json.dumps(metrics).encode()
