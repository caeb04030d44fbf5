"""One ``gang.run``, from its caller's side."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Future

from dask_gang import _arguments
from dask_gang._channel import payload
from dask_gang._errors import add_note
from dask_gang._gangs.client.data import Parts
from dask_gang._locks.lease import Lease


class Job:
    """A function and its arguments, pickled in the caller so that mistakes show there."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        _arguments.function(fn, "fn")
        self.futures: dict[Key, Future[Any]] = {}
        self.data = payload.dump((fn, args, kwargs), "fn or one of its arguments", self.futures)


async def run(
    lease: Lease, job: Job, parts: Parts, members: Sequence[str], name: str | None, attempt: int
) -> list[Any]:
    """Take the sub-lease, which starts the ranks, and return their results."""
    results: dict[int, bytes] = {}
    outcome: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    def end(error: Exception | None) -> None:
        if not outcome.done():
            outcome.set_result(error)

    def receive(op: str, fields: dict[str, Any]) -> None:
        index = fields["index"]
        if op == "failed":
            error = _rank_error(index, members[index], fields["error"])
            if fields["note"]:
                add_note(error, fields["note"])
            end(error)
        else:
            results[index] = fields["result"]
        if op == "failed" or len(results) == len(members):
            end(None)
            lease.finish()

    lease.on_message = receive
    lease.on_lost(end)
    try:
        await lease.acquire(
            "run",
            timeout=None,
            name=name,
            job=job.data,
            keys=list(job.futures),
            parts=list(zip(parts.homes, parts.keys, strict=True)),
            zipped=parts.zipped,
            attempt=attempt,
        )
        if (failure := await outcome) is not None:
            raise failure
    except BaseException:
        lease.abandon()
        lease.mark_reported()
        raise
    return [payload.load(results.pop(index)) for index in range(len(members))]


def _rank_error(index: int, worker: str, pickled: bytes) -> Exception:
    where = f"rank {index} on worker {worker}"
    error = payload.raisable(payload.load_error(pickled), where)
    add_note(error, f"Raised by {where}.")
    return error
