"""Builds the report behind `status`, the page and the command line."""

from __future__ import annotations

import asyncio
import json
import time
from dataclasses import is_dataclass
from typing import Any

from dask_gang._channel.scheduler import Hub
from dask_gang._jobs.scheduler import JobService
from dask_gang._leases.lease import Lease
from dask_gang._leases.scheduler import LeaseService
from dask_gang._views.scheduler.jobs import enclosing_job
from dask_gang._views.scheduler.turns import in_turns

#: After this many seconds of working out reasons, `snapshot` yields to the event loop.
_SLICE = 0.01


async def snapshot(
    hub: Hub, limit: int | None = None, find: str = "", id: str = ""
) -> dict[str, Any]:
    """The fields of `model.Status`, with the first ``limit`` holders and waiters that match.

    ``find`` matches an id, name or owner. ``id`` matches one lease or job, and what is inside it.
    With either, ``matches`` counts the matches as ``totals`` counts all, and only their runs are
    listed.

    The reasons of a long queue are worked out in slices. Who holds and who waits is then read in
    one go, so a request that was granted meanwhile is listed once, as a holder.
    """
    service = hub.service(LeaseService)
    explainer = service.explainer
    find = find.casefold()

    def matches(lease: Lease) -> bool:
        if id:
            own, outer = lease.job and lease.job.id, lease.gang and lease.gang.shown_id
            return id in (lease.id, own, outer, enclosing_job(lease))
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
        "totals": _counts(holders, waiting),
    }
    dossiers = hub.service(JobService).dossiers
    for run in report["runs"]:
        # A lease counts one attempt. A resumed job also has the reports from before its checkpoint.
        if (dossier := dossiers.get(run["id"])) is not None and dossier.course is not None:
            run["reports"] = max(run["reports"], dossier.course.reports)
    if find or id:
        ids = {lease.shown_id for lease in found}
        report["runs"] = [run for run in report["runs"] if run["id"] in ids]
        report["matches"] = _counts(found, len(waiters))
    return report


def _counts(holders: list[Lease], waiters: int) -> dict[str, int]:
    counts = {"holders": len(holders), "waiters": waiters}
    drivers = sum(lease.kind == "driver" for lease in holders)
    return {**counts, "drivers": drivers} if drivers else counts


async def to_json_in_turns(report: dict[str, Any]) -> str:
    """`to_json`, but yielding to the event loop while it encodes long lists."""
    members = []
    for key, value in report.items():
        if isinstance(value, list):
            text = f"[{', '.join([to_json(part)[1:-1] async for part in in_turns(value)])}]"
        else:
            text = to_json(value)
        members.append(f"{to_json(key)}: {text}")
    return f"{{{', '.join(members)}}}"


def _plain(value: object) -> object:
    return vars(value) if is_dataclass(value) else repr(value)


def to_json(report: object, indent: int | None = None) -> str:
    """Return strict JSON in ASCII, with no control character and no "<" that could start a tag.

    A lock's name that JSON cannot express, such as bytes, is given as its repr.
    """
    try:
        text = json.dumps(report, default=_plain, indent=indent, allow_nan=False)
    except ValueError:  # A lock's name is an infinite float, which ``default`` never sees.
        lax = json.dumps(report, default=_plain)
        text = json.dumps(json.loads(lax, parse_constant=lambda s: repr(float(s))), indent=indent)
    return text.replace("<", "\\u003c")
