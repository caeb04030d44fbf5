"""Prometheus metrics. No label holds users' text, so their number is bounded."""

from __future__ import annotations

import itertools
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args

from dask_gang._channel.scheduler import Hub
from dask_gang._dask import http
from dask_gang._leases.lease import Kind
from dask_gang._leases.scheduler import LeaseService

if TYPE_CHECKING:
    from prometheus_client import Metric

_BUCKETS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, float("inf"))


class Metrics:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._waits = {kind: [0] * len(_BUCKETS) for kind in get_args(Kind)}
        self._waited: defaultdict[str, float] = defaultdict(float)
        self._ends: defaultdict[tuple[str, str], int] = defaultdict(int)

    def granted(self, kind: str, waited: float) -> None:
        self._waits[kind][bisect_left(_BUCKETS, waited)] += 1
        self._waited[kind] += waited

    def ended(self, kind: str, outcome: str) -> None:
        self._ends[kind, outcome] += 1

    def expose(self) -> None:
        """Add the metrics to the scheduler's ``/metrics`` until the plugin is removed."""
        try:
            from prometheus_client import REGISTRY
        except ImportError:
            return
        REGISTRY.register(self)
        self._hub.teardown.callback(REGISTRY.unregister, self)

    def describe(self) -> list[Metric]:
        """Declare no names, which would clash between schedulers that share one registry."""
        return []

    def collect(self) -> Iterator[Metric]:
        if http.is_scraped(self._hub.scheduler):
            yield from self._gauges()
            yield from self._totals()

    def _gauges(self) -> Iterator[Metric]:
        from prometheus_client.core import GaugeMetricFamily

        def gauge(name: str, text: str, **options: Any) -> GaugeMetricFamily:
            return GaugeMetricFamily(http.metric_name(name), text, **options)

        service = self._hub.service(LeaseService)
        leases = service.leases.values()
        counts = Counter((lease.kind, lease.phase) for lease in leases)
        family = gauge("leases", "Requests and leases", labels=["kind", "state"])
        for labels in itertools.product(get_args(Kind), ("waiting", "held", "draining")):
            family.add_metric(labels, counts[labels])
        yield family

        now = time.monotonic()
        oldest = min((r.since for r in leases if r.waiting), default=now)
        yield gauge("longest_wait_seconds", "Age of the oldest waiter", value=now - oldest)

        holders = [lease for lease in leases if lease.kind != "driver" and not lease.waiting]
        states = {name: "held" for r in holders if r.held for name in r.names}
        states |= {a: "draining" for r in holders if r.draining for a in r.life.occupants}
        states |= dict.fromkeys(service.recovery.quarantined, "quarantined")
        workers = Counter(states.get(address, "free") for address in self._hub.scheduler.workers)
        family = gauge("workers", "Workers, by what leases do with them", labels=["state"])
        for state in ("free", "held", "draining", "quarantined"):
            family.add_metric([state], workers[state])
        yield family

        report = self._hub.report()
        parked = sum(report.get("parked", {}).values())
        yield gauge("parked_tasks", "Tasks that wait without a thread", value=parked)
        backlog = sum(pool["backlog"] for pool in report.get("pools", ()))
        yield gauge("pool_backlog", "Items of pools that no actor has taken", value=backlog)

    def _totals(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

        waits = HistogramMetricFamily(
            http.metric_name("wait_seconds"), "Time from request to grant", labels=["kind"]
        )
        bounds = [*(str(float(bound)) for bound in _BUCKETS[:-1]), "+Inf"]
        for kind, counts in self._waits.items():
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            waits.add_metric([kind], buckets, self._waited[kind])
        yield waits

        ends = CounterMetricFamily(
            http.metric_name("ended"), "Ended requests and leases", labels=["kind", "outcome"]
        )
        outcomes = ("released", "lost", "withdrawn", "failed")
        for kind, outcome in itertools.product(get_args(Kind), outcomes):
            ends.add_metric([kind, outcome], self._ends[kind, outcome])
        yield ends
