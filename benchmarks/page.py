"""The /gang page with 1,000 workers and 10,000 waiting gangs or jobs, and what observing costs.

The workers are stand-ins: each registers over a real connection, but runs nothing.
"""

import asyncio
import logging
import resource
import statistics
import time
import warnings

import dask.config
from common import report
from distributed import Client, Scheduler
from distributed.comm import connect
from distributed.versions import get_versions
from tornado.httpclient import AsyncHTTPClient

from dask_gang import GangPlugin, reserve, status, submit_gang
from dask_gang._channel.stream import greet
from dask_gang._jobs.scheduler import JobService
from dask_gang._leases.lease import Lease
from dask_gang._leases.scheduler import LeaseService
from dask_gang._views.scheduler.service import InspectionService

WORKERS, WAITERS, PAST, SIZE = 1000, 10_000, 5000, 4


async def stand_in(scheduler, number, versions):
    """Register a worker and its agent, and return their connections."""
    worker, agent = await connect(scheduler.address), await connect(scheduler.address)
    address = worker.local_address  # A port of our own, on which nothing listens.
    await worker.write(
        {
            "op": "register-worker",
            "reply": False,
            "address": address,
            "status": "running",
            "server_id": f"Worker-{number}",
            "nthreads": 1,
            "name": number,
            "now": time.time(),
            "resources": {},
            "memory_limit": 2**30,
            "metrics": {
                "bandwidth": {"total": 1e8, "workers": {}, "types": {}},
                "digests_total_since_heartbeat": {},
                "managed_bytes": 0,
                "memory": 0,
                "spilled_bytes": {"memory": 0, "disk": 0},
            },
            "pid": 0,
            "services": {},
            "local_directory": "",
            "versions": versions,
            "nanny": None,
            "extra": {},
            "stimulus_id": f"join-{number}",
        }
    )
    await worker.read()
    return worker, agent, await greet(agent, "worker", address, address)


async def timed(work):
    """The median time of ``work``, and the median of the longest pause of the loop during it."""
    times, pauses = [], []
    for _ in range(5):
        start = last = time.perf_counter()
        task, pause = asyncio.ensure_future(work()), 0
        while not task.done():
            await asyncio.sleep(0.001)  # A loop that spins would slow the thread that draws.
            pause, last = max(pause, time.perf_counter() - last), time.perf_counter()
        task.result()
        times.append(last - start)
        pauses.append(pause)
    return statistics.median(times), statistics.median(pauses)


def observer_cost(hub, cycles=50_000):
    views = hub.service(InspectionService)
    hooks = views.lease_requested, views.lease_granted, views.lease_ended, views.lease_freed
    leases = [Lease(f"lock-{n}", "lock", ("a", "b"), 2, token=n) for n in range(cycles)]
    start = time.perf_counter()
    for lease in leases:
        for hook in hooks:
            hook(lease)
    return (time.perf_counter() - start) / cycles


async def fill(leases):
    """Fill the history, hold all workers, and queue the waiters. Returns the waiters' tasks."""

    async def take_turns():
        for _ in range(PAST * SIZE // WORKERS):
            async with reserve(SIZE, name="past"):
                pass

    await asyncio.gather(*(take_turns() for _ in range(WORKERS // SIZE)))
    gangs = [reserve(SIZE, name=f"search-{n}") for n in range(WORKERS // SIZE + WAITERS)]
    tasks = [asyncio.ensure_future(gang.acquire()) for gang in gangs]
    while len(leases.leases) < len(gangs):
        await asyncio.sleep(0.1)
    return tasks


async def views(scheduler, what, id):
    def get(path):
        return lambda: AsyncHTTPClient().fetch(
            f"http://127.0.0.1:{scheduler.http_server.port}{path}"
        )

    stock, _ = await timed(get("/json/identity.json"))
    for name, work, limit in [
        ("/gang", get("/gang"), 0.25),
        ("/gang?find=search-9999", get("/gang?find=search-9999"), 0.25),
        ("/gang?id=, the last one", get(f"/gang?id={id}"), 0.25),
        ("/gang, the most rows", get(f"/gang?limit={WAITERS}"), 2),
        ("/gang.json, every row", get("/gang.json"), 2),
        ("status(), every waiter", status, 2),
    ]:
        took, pause = await timed(work)
        # The pause during status() includes the client's decoding, which shares this loop.
        is_page = work is not status
        report(
            f"{name}; {WORKERS:,} workers, {WAITERS:,} {what}",
            f"{took * 1000:.0f} ms, {took / stock:.1f} times Dask's identity.json; "
            f"longest pause of the loop {pause * 1000:.0f} ms",
            f"under {limit:g} s" + ", and a pause under 100 ms" * is_page,
            took < limit and (pause < 0.1 or not is_page),
        )


async def measure():
    async with (
        Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0") as scheduler,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await client.register_plugin(GangPlugin())
        hub = scheduler.plugins["dask-gang"]
        cost = observer_cost(hub) * 1e6
        report("Observing one lock cycle in a flood", f"{cost:.1f} µs", "under 10 µs", cost < 10)

        versions = get_versions()
        comms = [await stand_in(scheduler, number, versions) for number in range(WORKERS)]
        tasks = await fill(hub.service(LeaseService))
        now = await status()
        assert (len(now.workers), len(now.waiters)) == (WORKERS, WAITERS)

        await views(scheduler, "waiters", now.waiters[-1].id)
        for task in reversed(tasks[-WAITERS:]):
            task.cancel()
        await asyncio.gather(*tasks[-WAITERS:], return_exceptions=True)
        del tasks[-WAITERS:], now
        for number in range(WAITERS):
            job = submit_gang(print, size=SIZE, name=f"search-{number}", detach=True)
            await job.submitted()
        assert (await status()).totals["waiters"] == WAITERS
        await views(scheduler, "waiting jobs", job.id)
        # Or they would start on the stand-ins.
        for waiting in reversed(list(hub.service(JobService).jobs.values())):
            waiting.stop("the benchmark is over")
        while hub.service(JobService).keepers:
            await asyncio.sleep(0.1)
        await views(scheduler, "past jobs", job.id)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await client.close()
        # Once they have left, the scheduler has no stand-in to call as it closes.
        for worker, agent, _ in comms:
            worker.abort()
            agent.abort()
        while scheduler.workers:
            await asyncio.sleep(0.1)


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10 * WORKERS), most))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with dask.config.set({"distributed.scheduler.worker-ttl": None, "gang.log-after": None}):
        asyncio.run(measure())
    logging.disable(logging.NOTSET)


if __name__ == "__main__":
    main()
