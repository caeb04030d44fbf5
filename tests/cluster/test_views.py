"""status() and timeline() as objects, text and HTML."""

import re
import threading
from xml.etree import ElementTree

import dask.config
import distributed
import pytest
from clusters import addresses, start_cluster, until, until_async, with_async_client
from distributed import Client, Event
from leases import is_empty, kill, queue_up
from pages import ESCAPED, NASTY, Parsed

import dask_gang
from dask_gang import MultiLock, Pool, force_release, reserve, status, submit_gang, timeline
from dask_gang._views.scheduler import snapshot

SVG = "{http://www.w3.org/2000/svg}"


def bars(picture):
    """The colour and the tooltip of each bar."""
    paths = ElementTree.fromstring(picture.to_svg()).iter(f"{SVG}path")
    return [(path.get("fill"), path[0].text) for path in paths if len(path)]


def test_an_idle_cluster(client):
    assert repr(status()) == "4 workers, 0 holders, 0 waiters"
    assert "No gang" in str(timeline()) and "No gang" in timeline().to_svg()


@pytest.mark.filterwarnings("ignore:.*waits for workers to join")
def test_tables_list_waiters_in_order_with_reasons(client, threads):
    first, second, *_ = sorted(addresses(client), key=status().workers.get)
    reserve(workers=[first, second], name="search-3").acquire()
    queue_up(threads, reserve(workers=[first], name="one").acquire)
    queue_up(threads, reserve(3, name="urgent", priority=5).acquire)
    queue_up(threads, reserve(9, name="huge").acquire)

    now = status()
    assert [(w.position, w.name) for w in now.waiters] == [(1, "urgent"), (2, "one"), (3, "huge")]
    expected = [
        r"needs 3 of the workers: workers \d and \d, held by 'search-3' for [\d.]+ s",
        rf"needs worker 0 \({first}\), held by 'search-3' for [\d.]+ s",
        "needs 9 workers, the cluster has 4",
    ]
    for text in (str(now), " ".join(Parsed(now._repr_html_()).texts)):
        order = ["Holders", now.holders[0].id, "workers 0, 1", "Waiters", *expected]
        assert re.search(".*".join(order), " ".join(text.split()))


def test_a_reason_names_the_resources_and_a_strict_strategy(threads):
    with start_cluster(2, resources={"GPU": 1}) as cluster, Client(cluster):
        reserve(2, name="first").acquire()
        queue_up(threads, reserve(1, resources={"GPU": 1}).acquire)
        queue_up(threads, reserve(2, strategy="strict_pack").acquire)
        gpu, packed = (waiter.reason for waiter in status().waiters)
    assert re.match(r"needs 1 worker with GPU=1: workers \d and \d, held by 'first'", gpu)
    assert packed.startswith("needs 2 workers on one host: workers")


def test_a_long_reason_says_that_there_is_more(client, threads):
    locks = [MultiLock([name]) for name in "abcd"]
    assert all(lock.acquire() for lock in locks)
    queue_up(threads, MultiLock(list("abcd")).acquire)
    reason = status().waiters[0].reason
    assert reason.count("held by") == 3 and reason.endswith("; and more")


def test_long_names_and_numbers_leave_a_reason_readable(client, threads):
    names = ["x" * 100_000, 3]
    MultiLock(names).acquire()
    queue_up(threads, MultiLock(names).acquire)
    now = status()
    assert re.match(r"needs 'x{50}\.\.\.x{25}' and the name 3, held by", now.waiters[0].reason)
    assert list(now.holders[0].names) == names
    assert max(len(str(event)) for event in client.get_events("gang")) < 1000


def test_draining_and_quarantined_workers():
    def stubborn(rank):
        Event(f"started-{rank.index}").set()
        Event(f"stop-{rank.index}").wait()

    with (
        dask.config.set({"gang.drain.grace": 0}),
        start_cluster(2) as cluster,
        Client(cluster) as client,
    ):
        submit_gang(stubborn, size=2, name="stuck")
        assert Event("started-0").wait(60) and Event("started-1").wait(60)
        gang = next(entry for entry in status().holders if entry.kind == "gang")
        force_release(gang.id)
        until(lambda: [row.state for row in status().draining] == ["quarantined"] * 2)
        assert "2 quarantined" in str(status()) and "no nanny" in status()._repr_html_()

        Event("stop-0").set()
        until(lambda: len(status().draining) == 1)
        drains = {s.workers: s.end for s in timeline().spans if s.state == "draining"}
        assert drains[gang.names[:1]] is not None and drains[gang.names[1:]] is None
        assert any("Failed: LeaseLostError: 'stuck' was" in title for _, title in bars(timeline()))

        Event("stop-1").set()
        until(is_empty)
        assert all(span.end for span in timeline().spans)
        actions = {event["action"] for _, event in client.get_events("gang")}
        assert {"lost", "draining", "quarantined", "quarantine-ended", "drained"} <= actions


def test_parked_tasks_and_pools(client):
    class Slow:
        def work(self):
            Event("go").wait()

    @dask_gang.task
    def parent(worker):
        return dask_gang.spawn.options(workers=[worker])(lambda: Event("go").wait()).result()

    here, there = addresses(client)[:2]
    status()
    future = client.submit(parent, there, workers=[here])
    with Pool(Slow, size=1, buffer=1) as pool:
        items = [pool.submit("work") for _ in range(3)]
        until(lambda: status().parked.get(here) == 1)
        until(lambda: [entry.backlog for entry in status().pools] == [2])
        text = " ".join(str(status()).split())
        assert re.search(rf"Parked tasks WORKER PARKED (\d 1 )?{status().workers[here]} 1", text)
        assert re.search(r"Pool\(.*Slow\) 1 of 1 1 2 .* waits for", text)
        Event("go").set()
        assert [item.result() for item in items] == [None] * 3 and future.result()


def test_names_stay_text(client, threads):
    reserve(4, name=NASTY).acquire()
    MultiLock([NASTY]).acquire()
    queue_up(threads, reserve(1, name=NASTY).acquire)
    queue_up(threads, MultiLock([NASTY]).acquire)
    assert status().holders[0].name == NASTY
    for view in (status(), timeline()):
        assert all(line.isprintable() for line in str(view).split("\n"))
        parsed = Parsed(view._repr_html_())
        assert "script" not in parsed.tags
        assert any(text.startswith(ESCAPED[:30]) for text in parsed.texts)
    assert bars(timeline())[0][1].startswith(ESCAPED)
    assert client.get_events("gang")[0][1]["name"] == ESCAPED


def test_workers_names_stay_text():
    with start_cluster(0) as cluster, Client(cluster) as client:
        name = "<b>\x1b[2J"

        async def start():
            return await distributed.Worker(cluster.scheduler_address, name=name, host="127.0.0.1")

        worker = client.sync(start)
        with reserve(1):
            for view in (status(), timeline()):
                assert "<b>\\x1b[2J" in str(view) and "b" not in Parsed(view._repr_html_()).tags
        client.sync(worker.close)


@with_async_client(1)
async def test_a_long_queue_is_cut_short_only_in_print(client):
    assert await MultiLock(["a"]).acquire()
    waits = [client.loop.asyncio_loop.create_task(MultiLock(["a"]).acquire()) for _ in range(130)]

    async def all_wait():
        return len((await status()).waiters) == 130

    await until_async(all_wait)
    now = await status()
    assert "30 not shown" in str(now) and "30 not shown" in now._repr_html_()
    assert now.waiters[99].id in str(now) and now.waiters[100].id not in str(now)
    for wait in waits:
        wait.cancel()


def test_a_grant_during_a_report_is_listed_once(client, threads, monkeypatch):
    MultiLock(["a"]).acquire()
    for _ in range(3):
        queue_up(threads, MultiLock(["a"]).acquire)
    before = status()
    leases = client.cluster.scheduler.plugins["dask-gang"].service(snapshot.LeaseService)
    entry, once = leases.explainer.entry, threading.Lock()

    def release_after_the_first(record, *rest):
        if once.acquire(blocking=False):
            leases.hub.loop.call_soon(leases.release, leases.leases[before.holders[0].id])
        return entry(record, *rest)

    monkeypatch.setattr(snapshot, "_SLICE", -1)
    monkeypatch.setattr(leases.explainer, "entry", release_after_the_first)
    after = status()
    assert [e.id for e in after.holders + after.waiters] == [e.id for e in before.waiters]
    assert [w.position for w in after.waiters] == [1, 2]


def test_the_timeline_has_gangs_runs_and_locks_on_workers(client, threads, tmp_path):
    workers = addresses(client)
    with reserve(workers=workers[:2], name="first") as first:
        later = queue_up(threads, reserve(workers=workers[1:3], name="second").acquire)
        first.run(lambda rank: None)
    second = later.result()
    with distributed.MultiLock([workers[3], "table"]), MultiLock(["no worker"]):
        pass

    picture = timeline()
    one, run, two, lock = picture.spans
    assert [(span.kind, span.workers) for span in picture.spans] == [
        ("gang", tuple(first.workers)),
        ("run", tuple(first.workers)),
        ("gang", tuple(second.workers)),
        ("stock", (workers[3],)),
    ]
    assert run.gang == one.id and two.end is None
    assert two.start - two.waited < run.start < run.end <= one.end <= two.start
    assert max(picture.queue) == 1 and picture.queue[-1] == 0
    colours = {title.split()[0].rstrip(":"): fill for fill, title in reversed(bars(picture))}
    assert len({colours["first"], colours["second"], colours[lock.id]}) == 3

    picture.save(tmp_path / "t.svg")
    assert ElementTree.parse(tmp_path / "t.svg").getroot().tag == f"{SVG}svg"
    with pytest.raises(ValueError, match=r"end in \.svg"):
        picture.save(tmp_path / "t.png")
    with pytest.raises(ValueError, match="last must be"):
        timeline(last="soon")
    assert [span.name for span in timeline(last=0).spans] == ["second"]


@pytest.mark.slow
def test_a_restarted_worker_keeps_its_row_and_its_past(process_client):
    gang = reserve(1, name="doomed").acquire()
    kill(process_client, gang.workers[0])
    until(lambda: len(timeline().workers) == 3)
    (span,) = timeline().spans
    assert gang.workers[0] in span.error
    assert len(re.findall("^worker", str(timeline()), re.MULTILINE)) == 2


def test_history_is_bounded():
    with (
        dask.config.set({"gang.inspection.history": 10}),
        start_cluster(2) as cluster,
        Client(cluster),
    ):
        for number in range(20):
            with reserve(2, name=str(number)):
                pass
        for _ in range(50):
            with MultiLock(["not a worker"]):
                pass
        assert [span.name for span in timeline().spans] == ["15", "16", "17", "18", "19"]


def test_reprs_say_what_is_held(client):
    lock, gang = MultiLock(["a"]), reserve(1, name="mine")
    before = repr(lock), repr(gang)
    with lock, gang:
        assert "'a'" in repr(lock) and "'mine'" in repr(gang) and gang.workers[0] in repr(gang)
        assert repr(lock) not in before and repr(gang) not in before
