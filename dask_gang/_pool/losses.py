"""How `schedule` learns that one of its workers, which may be any object, has died."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import BrokenExecutor, Executor
from contextlib import suppress

from dask.typing import Key
from distributed import Actor, Client

from dask_gang._channel.client import channel_of
from dask_gang._dask.client import scheduler_of
from dask_gang._dask.futures import is_lost_actor
from dask_gang._errors import GangError
from dask_gang._pool.messages import FindStranded
from dask_gang._pool.pool import Pool

#: Seconds between two checks of the tasks in flight.
_INTERVAL = 0.5
_REMOVAL = "remove-worker"


def is_dead(worker: object, error: BaseException | None = None) -> bool:
    """Whether ``worker`` would fail any further item. ``error`` is its last item's exception."""
    if isinstance(worker, Actor):
        return is_lost_actor(worker, error)
    if isinstance(worker, Client):
        return worker.status in ("closing", "closed")
    if isinstance(worker, Pool):
        return worker._is_dead(after_failure=error is not None)
    # An executor has no public state or exception class for being shut down, only this message.
    is_shut_down = isinstance(error, RuntimeError) and "cannot schedule new futures" in str(error)
    return isinstance(worker, Executor) and (is_shut_down or isinstance(error, BrokenExecutor))


async def look_out(
    client: Client,
    in_flight: Callable[[], Collection[Key] | None],
    report: Callable[[Mapping[Key, str]], object],
) -> None:
    """Poll for tasks that need a worker which has left, and ``report`` that address for each key.

    Dask lets such a task wait for ever, and tells nobody. ``in_flight()`` gives the keys to check,
    or None to end the polling.
    """
    scheduler = scheduler_of(client)
    suspect = {"no-worker"}
    for look in itertools.count(1):
        await asyncio.sleep(_INTERVAL)
        if (keys := in_flight()) is None:
            return
        stranded: Mapping[Key, str] = {}
        # If the scheduler is lost, the client cancels the futures, and that ends their items.
        with suppress(OSError, GangError):
            states = await scheduler.get_task_status(keys=list(keys)) if keys else {}
            # Once a worker has left, a "waiting" task may depend on a task that needed that worker.
            # The scheduler's event log says whether one has left. It is long, so only every fourth
            # poll fetches it.
            if "waiting" in set(states.values()) - suspect and look % 4 == 0:
                events = await scheduler.events(topic="all")
                if any(isinstance(e, dict) and e.get("action") == _REMOVAL for _, e in events):
                    suspect.add("waiting")
            # Only this question needs the plugin, so a schedule without trouble registers none.
            if stuck := [key for key, state in states.items() if state in suspect]:
                stranded = await (await channel_of(client)).ask(FindStranded(stuck))
        report(stranded)
