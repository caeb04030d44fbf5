"""`status`, `timeline` and `force_release`."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar, cast

import msgspec
from distributed import Client

from dask_gang import _arguments
from dask_gang._channel.client import ask_scheduler, open_channel_of
from dask_gang._channel.messages import Question
from dask_gang._leases.messages import ForceRelease
from dask_gang._runtime import clients
from dask_gang._views.messages import GetStatus, GetTimeline
from dask_gang._views.model import Status, Timeline

T = TypeVar("T")


class _Status(Status, clients.Later[Status]):
    """A `Status` or, for an asynchronous caller, an awaitable of one."""


class _Timeline(Timeline, clients.Later[Timeline]):
    """A `Timeline` or, for an asynchronous caller, an awaitable of one."""


def status(client: Client | None = None) -> _Status:
    """Return who holds what, and who waits for what and why.

    Returns
    -------
    Status
        With ``holders``, ``waiters``, ``draining``, ``parked`` and ``pools``. It prints as
        tables, and shows as HTML in Jupyter.
    """
    return cast("_Status", _call(client, GetStatus(), Status))


def timeline(client: Client | None = None, *, last: _arguments.Duration | None = None) -> _Timeline:
    """Return the picture of which gang held which workers when.

    Parameters
    ----------
    last
        Only this much time up to now, such as ``"5m"``. By default, all that the scheduler keeps.

    Returns
    -------
    Timeline
        It shows as a picture in Jupyter and prints as a drawing in characters.
        ``save("timeline.svg")`` writes it to a file, and ``spans`` has the data.
    """
    question = GetTimeline(_arguments.duration(last, "last"))
    return cast("_Timeline", _call(client, question, Timeline))


def force_release(id: str, client: Client | None = None) -> clients.Later[None]:
    """End the lease or request with this id, as `status` lists it.

    Its owner gets `LeaseLostError`. Workers on which its ranks still run are drained first;
    a second call gives up on that too.
    """
    if not isinstance(id, str):
        raise TypeError(f"id must be the id of an entry of status(), not {id!r}")
    return cast("clients.Later[None]", _call(client, ForceRelease(id), None))


def _call(client: Client | None, question: Question[T], kind: type[object] | None) -> object:
    found = clients.find_client(client)

    async def work() -> object:
        answer = msgspec.convert(await ask_scheduler(found, question), kind)
        if isinstance(answer, Status) and (channel := open_channel_of(found)):
            return replace(answer, page=channel.page())
        return answer

    return clients.call(found, work)
