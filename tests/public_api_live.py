"""The parts of the public API that only a running cluster shows.

Each function takes the client of a fresh cluster of four in-process workers. It reaches every
object through public calls alone.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import dask.config
import numpy as np
import pytest
from clusters import PATIENCE, addresses, python, until
from distributed import Event
from distributed import MultiLock as StockLock
from pages import get
from prometheus_client.parser import text_string_to_metric_families
from public_api import describe, kind_of
from trainables import Walk

import dask_gang
from dask_gang import GangError, MultiLock, Pool, reserve, spawn, status, submit_gang, timeline
from dask_gang.trials import ASHA, PBT, SuccessiveHalving, TrialRunner


class Waiter:
    def wait(self, name):
        Event(name).wait()

    def echo(self, item):
        return item


def report_once(rank):
    rank.report({"loss": 1.0}, checkpoint=1)


def ignore_cancel(rank):
    Event("started").set()
    Event("finish").wait()


@dask_gang.task
def park():
    Event("finish").wait()


@contextmanager
def busy(client):
    """Put at least one row into every table of `status` and of `timeline`."""
    with dask.config.set({"gang.drain.grace": 0, "gang.inspection.events-per-second": 50}):
        status()
    stuck, held, free, _ = addresses(client)

    run = submit_gang(ignore_cancel, workers=[stuck], name="stuck")
    assert Event("started").wait(PATIENCE)
    dask_gang.force_release(next(e.id for e in status().holders if e.kind == "gang"))
    until(lambda: [row.state for row in status().draining] == ["quarantined"])

    parked = client.submit(park, workers=[free])
    until(lambda: status().parked)
    lock, stock = MultiLock(["table"]), StockLock(["stock"])
    assert lock.acquire() and stock.acquire()
    gang = reserve(workers=[held], name="held").acquire()
    with gang.use():
        inner = reserve(1, name="inner").acquire()
    waiting = submit_gang(repr, workers=[held], name="waiting")
    until(lambda: status().waiters)
    with Pool(Waiter, size=1, buffer=1) as pool:
        items = [pool.submit("wait", "finish") for _ in range(2)]
        until(lambda: [entry.backlog for entry in status().pools] == [1])
        try:
            yield
        finally:
            waiting.cancel()
            until(lambda: not status().waiters)
            Event("finish").set()
    assert [item.result() for item in items] == [None, None] and parked.result() is None
    assert isinstance(run.exception(), dask_gang.LeaseLostError)
    for holder in (lock, stock, inner, gang):
        holder.release()
    until(lambda: not status().holders and not status().draining)


def raised(call, *args, **kwargs):
    with pytest.raises(GangError) as caught:
        call(*args, **kwargs)
    return caught.value


def experiment(folder):
    """A runner with one finished trial, and the errors of trials that have no exported name."""
    options = {"metric": "loss", "max_steps": 2, "checkpoint_every": 1, "path": folder / "run"}
    with TrialRunner(Walk, **options) as runner:
        trial = runner.add_trial({"seed": 0})
        runner.run(progress=False)
        illegal = raised(runner.pause_trial, trial)
    (folder / "damaged").mkdir()
    (folder / "damaged" / "journal.msgpack").write_bytes(b"This is no journal." * 10)
    errors = {
        "illegal call": illegal,
        "existing experiment": raised(TrialRunner, Walk, **options),
        "missing experiment": raised(TrialRunner.restore, folder / "missing", Walk),
        "damaged journal": raised(TrialRunner.restore, folder / "damaged", Walk),
    }
    return SimpleNamespace(runner=runner, trial=trial, errors=errors)


def timeout_error():
    gang = reserve().acquire()
    error = raised(reserve(1, timeout=0).acquire)
    gang.release()
    return error


def returned_objects(client, folder, inherited=True):
    found = {}

    def note(name, thing):
        found[name] = describe(thing, inherited)

    with busy(client):
        now, past = status(), timeline()
    note("status()", now)
    note("status().holders[i]", next(e for e in now.holders if e.name == "held"))
    for table in ("waiters", "draining", "pools"):
        note(f"status().{table}[i]", getattr(now, table)[0])
    note("timeline()", past)
    note("timeline().spans[i]", next(span for span in past.spans if span.error))

    with MultiLock(["a"], ttl=PATIENCE) as lock:
        note("MultiLock(...)", lock)
    with reserve(1, name="one") as gang:
        note("reserve(...)", gang)
        note("gang.use()", gang.use())
        (found["rank"],) = gang.run(describe, inherited)
    note("submit_gang(...)", future := submit_gang(repr, size=1))
    future.result()
    detached = submit_gang(report_once, size=1, detach=True, name="detached")
    detached.result()
    note("submit_gang(..., detach=True)", detached)
    note("job.attempts[i]", detached.attempts[0])
    note("get_job(...)", dask_gang.get_job("detached"))
    note("wait(...)", dask_gang.wait([future]))
    note("Folder(...)", dask_gang.Folder(folder))
    note("Batches(...)", batches := dask_gang.Batches(np.arange(24), batch_size=12))
    note("batches.of(...)", batches.of(None))

    @dask_gang.task
    def parent():
        return describe(spawn(int), inherited)

    found["spawn(...) in a task"] = client.submit(parent).result()
    note("spawn.options(...)", spawn.options(priority=1))
    note("on_done(...)", dask_gang.on_done(future, repr))
    note("schedule(...)[i]", dask_gang.schedule([lambda worker: future], ["worker"])[0])
    with Pool(Waiter, size=1) as pool:
        note("pool.submit(...)", pool.submit("echo", 1))
        note("pool.imap_unordered(...)", pool.imap_unordered("echo", []))

    trials = experiment(folder)
    note("TrialRunner(...)", trials.runner)
    note("runner.trials[i]", trials.trial)
    note("ASHA()", ASHA())
    note("PBT(...)", PBT(2, {"rate": (0.1, 1.0)}))
    note("SuccessiveHalving()", SuccessiveHalving())
    for cause, error in {"timeout": timeout_error(), **trials.errors}.items():
        note(f"error: {cause}", error)
    return found


def json_keys(value, path="", found=None):
    """The kinds of value under each key. Null is left out, as most keys can also be null."""
    found = {} if found is None else found
    if path:
        kinds = {*found.get(path, ()), kind_of(value)} - {"None"}
        found[path] = sorted(kinds)
    if isinstance(value, dict):
        for key, item in value.items():
            json_keys(item, f"{path}.{'ADDRESS' if '://' in key else key}", found)
    elif isinstance(value, list | tuple):
        for item in value:
            json_keys(item, f"{path}[]", found)
    return found


def routes(client):
    found = {}
    for path in ("/gang", "/gang/", "/gang.json"):
        for query in ("", "?limit=1&find=held&last=5m", "?limit=many", "?last=soon"):
            with get(client, path + query) as response:
                found[path + query] = f"{response.status} {response.headers.get_content_type()}"
    return found


def metrics(client):
    with get(client, "/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    found = {}
    for family in families:
        if family.name.startswith("dask_gang"):
            labels = {label for sample in family.samples for label in sample.labels}
            found[family.name] = {
                "type": family.type,
                "samples": sorted({sample.name for sample in family.samples}),
                # As one string, because another label would split every existing series.
                "labels": ", ".join(sorted(labels)),
            }
            for label in sorted(labels):
                values = [s.labels[label] for s in family.samples if label in s.labels]
                found[family.name][f"values of {label}"] = list(dict.fromkeys(values))
    return found


def events(client):
    """The fields of each action by topic, once `busy` has caused most of the actions."""

    def actions():
        return {event["action"] for _, event in client.get_events("gang")}

    def flood():
        for _ in range(50):
            with MultiLock(["flood"]):
                pass
        return "skipped" in actions()

    timeout_error()
    until(flood)
    gang = {}
    for _, event in client.get_events("gang"):
        json_keys(event, found=gang.setdefault(event["action"], {}))

    with python(WORKER_WITHOUT_THE_PACKAGE, client.scheduler.address):
        _, unfit = until(lambda: client.get_events("gang-unfit"))[0]
    return {"gang": dict(sorted(gang.items())), "gang-unfit": json_keys(unfit)}


WORKER_WITHOUT_THE_PACKAGE = """
    import asyncio, sys, distributed
    sys.modules["dask_gang"] = None

    async def main():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with distributed.Worker(sys.argv[1], **options) as worker:
            await worker.finished()

    asyncio.run(main())
"""


def outputs(client):
    """What programs outside Python read: routes, JSON, metrics and events."""
    command = [sys.executable, "-m", "dask", "gang", "status", client.scheduler.address, "--json"]
    with busy(client):
        with get(client, "/gang.json") as response:
            page = json.load(response)
        printed = subprocess.check_output([*command, "--timeout", f"{PATIENCE}s"])
        found = {
            "routes": routes(client),
            "/gang.json": json_keys(page),
            "dask gang status --json": json_keys(json.loads(printed)),
            "metrics": metrics(client),
        }
    return {**found, "events": events(client)}
