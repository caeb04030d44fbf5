"""`status`, `timeline` and `force_release`."""

from __future__ import annotations

from typing import Any

import msgspec
from distributed import Client

from dask_gang import _arguments
from dask_gang._channel import bridge
from dask_gang._views.model import Status, Timeline


def status(client: Client | None = None) -> Any:
    """Return who holds what, and who waits for what and why.

    Returns
    -------
    Status
        With ``holders``, ``waiters``, ``draining``, ``parked`` and ``pools``. It prints as
        tables, and shows as HTML in Jupyter.
    """
    return _call(client, Status, "status")


def timeline(client: Client | None = None, *, last: _arguments.Duration | None = None) -> Any:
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
    return _call(client, Timeline, "timeline", last=_arguments.duration(last, "last"))


def force_release(id: str, client: Client | None = None) -> Any:
    """End the lease or request with this id, as `status` lists it.

    Its owner gets `LeaseLostError`. Workers on which its ranks still run are drained first;
    a second call gives up on that too.
    """
    if not isinstance(id, str):
        raise TypeError(f"id must be the id of an entry of status(), not {id!r}")
    return _call(client, None, "force_release", id=id)


async def ask(client: Client, op: str, **fields: Any) -> Any:
    return await (await bridge.channel_of(client)).ask(op, **fields)


def _call(
    client: Client | None, kind: type[Status | Timeline] | None, op: str, **fields: Any
) -> Any:
    found = bridge.find_client(client)

    async def work() -> Any:
        answer = await ask(found, op, **fields)
        return kind and msgspec.convert(answer, kind)

    return bridge.call(found, work)
