"""Builds the report behind `status`, the page and the command line."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any

from dask_gang._channel.scheduler import Hub
from dask_gang._leases.lease import Lease
from dask_gang._leases.scheduler import LeaseService

#: After this many seconds of working out reasons, the scheduler's other work gets a turn.
_SLICE = 0.01


async def snapshot(
    hub: Hub, limit: int | None = None, find: str = "", id: str = ""
) -> dict[str, Any]:
    """The first ``limit`` holders and waiters with ``find`` in their id, name or owner.

    With ``id``, it has only that lease and those inside it. With either, ``matches`` counts them
    as ``totals`` counts all, and only their runs are listed.

    The reasons of a long queue are worked out in slices. Who holds and who waits is then read in
    one go, so a request that was granted meanwhile is listed once, as a holder.
    """
    service = hub.service(LeaseService)
    explainer = service.explainer
    find = find.casefold()

    def matches(lease: Lease) -> bool:
        if id:
            return id in (lease.shown_id, lease.gang and lease.gang.shown_id)
        owner = lease.owner or lease.submitter or ""
        return not find or find in f"{lease.shown_id} {lease.name or ''} {owner}".casefold()

    def queue() -> tuple[list[tuple[int, Lease]], int]:
        ids = service.queue()
        places = enumerate(map(service.leases.__getitem__, ids if find or id else ids[:limit]), 1)
        return [place for place in places if matches(place[1])], len(ids)

    waiters, waiting = queue()
    entries: dict[Lease, dict[str, Any]] = {}
    starts = explainer.expected_starts() if waiters else {}
    began = resumed = time.monotonic()
    for _, lease in waiters[:limit]:
        if time.monotonic() > resumed + _SLICE:
            await asyncio.sleep(0.001)
            resumed = time.monotonic()
        if lease.waiting:
            entries[lease] = explainer.entry(lease, time.monotonic(), starts)
    if resumed != began:
        waiters, waiting = queue()

    now = time.monotonic()
    holders = [lease for lease in service.leases.values() if not lease.waiting]
    found = list(filter(matches, holders))
    report: dict[str, Any] = {
        "holders": [explainer.entry(lease, now) for lease in found[:limit]],
        "waiters": [
            {**(entries.get(lease) or explainer.entry(lease, now)), "position": position}
            for position, lease in waiters[:limit]
        ],
        "draining": explainer.draining(now),
        **hub.report(),
        "workers": {address: str(w.name) for address, w in hub.scheduler.workers.items()},
        "totals": {"holders": len(holders), "waiters": waiting},
    }
    if find or id:
        ids = {lease.shown_id for lease in found}
        report["runs"] = [run for run in report["runs"] if run["id"] in ids]
        report["matches"] = {"holders": len(found), "waiters": len(waiters)}
    return report


def to_json(report: object, indent: int | None = None) -> str:
    """Return strict JSON in ASCII, with no control character and no "<" that could start a tag.

    A lock's name that JSON cannot express, such as bytes, is given as its repr.
    """
    try:
        text = json.dumps(report, default=repr, indent=indent, allow_nan=False)
    except ValueError:  # A lock's name is an infinite float, which ``default`` never sees.
        lax = json.dumps(report, default=repr)
        text = json.dumps(json.loads(lax, parse_constant=lambda s: repr(float(s))), indent=indent)
    return text.replace("<", "\\u003c")
