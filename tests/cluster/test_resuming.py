"""Runs that stall, shrink, grow, and wait for their workers to come back."""

import threading
import time

import dask
import dask.array as da
import pytest
from clusters import add_worker, remove_worker, until
from distributed import Event
from leases import is_empty

from dask_gang import PreemptedError, StalledError, WorkerLostError, reserve, status, submit_gang
from dask_gang._channel.bootstrap import PLUGIN_NAME
from dask_gang._leases.scheduler import LeaseService
from dask_gang._reports.scheduler import ReportService


def until_told(rank):
    """Steps with a checkpoint each, in which the ranks add up their rows."""
    step, rows = rank.checkpoint or 0, [row for part in rank.parts for row in part.tolist()]
    while not rank.broadcast(rank.index == 0 and Event("enough").is_set()):
        shares = rank.allgather(rows)
        step += 1
        metrics = {"step": step, "size": rank.size, "shares": shares}
        rank.report(metrics, checkpoint=step if rank.index == 0 else None)
        time.sleep(0.01)
    return rank.attempt


def latest(future, size):
    return until(lambda: (last := future.reports[-1:]) and last[0]["size"] == size and last[0])


def test_an_elastic_run_shrinks_and_grows(client):
    data = da.arange(120, chunks=10).persist()
    with dask.config.set({"gang.grow-after": "200ms"}):
        future = submit_gang(until_told, min_size=2, size=4, retries=1, data=data)
    for change, size in [(None, 4), (remove_worker, 3), (add_worker, 4)]:
        if change:
            change(client, 1)
        shares = latest(future, size)["shares"]
        assert sorted(row for share in shares for row in share) == list(range(120))
        assert {len(share) for share in shares} == {120 // size}
    Event("enough").set()
    assert future.result() == [2] * 4
    assert [r["step"] for r in future.reports] == list(range(1, len(future.reports) + 1))


def test_growing_costs_no_retry_and_waits_for_a_while(client):
    other = reserve(2).acquire()
    with dask.config.set({"gang.grow-after": "1s"}):
        future = submit_gang(until_told, min_size=1)
    latest(future, 2)
    other.release()
    freed = time.monotonic()
    latest(future, 4)
    assert time.monotonic() - freed > 0.9
    Event("enough").set()
    assert future.result() == [1] * 4


def test_a_retry_does_not_start_on_the_first_ranks_to_stop(client):
    def work(rank):
        if rank.attempt == 0:
            rank.barrier()
            assert rank.index
            if rank.index == 3:
                Event("draining").wait()
        return rank.size

    future = submit_gang(work, min_size=1, size=4, retries=1)
    until(lambda: len(status().draining) == 1)
    Event("draining").set()
    assert future.result() == [4] * 4


@pytest.mark.parametrize("by_address", [False, True])
def test_a_retry_waits_for_a_named_worker(client, by_address):
    workers = [client.cluster.workers[n].address if by_address else n for n in (2, 1)]
    future = submit_gang(until_told, workers=workers, retries=1, timeout=60 if by_address else None)
    latest(future, 2)
    remove_worker(client, 1)
    (waiter,) = until(lambda: status().waiters)
    assert repr(workers[1]) in waiter.reason and "come back" in waiter.reason
    with reserve(3, timeout=30):
        pass
    Event("enough").set()
    add_worker(client, 1)
    assert future.result() == [1, 1]
    until(is_empty)


def test_a_named_worker_that_stays_away(client):
    future = submit_gang(until_told, workers=[0, 1], retries=5, timeout=0.5)
    latest(future, 2)
    remove_worker(client, 1)
    with pytest.raises(WorkerLostError, match=r"worker 1 .*come back") as caught:
        future.result()
    assert isinstance(caught.value, TimeoutError)
    until(is_empty)


@pytest.mark.parametrize("size", [None, 3])
def test_a_retry_goes_on_with_enough_of_the_named_workers_until_all_are_back(client, size):
    with dask.config.set({"gang.grow-after": "100ms"}):
        future = submit_gang(until_told, workers=[0, 1, 2], size=size, min_size=2, retries=1)
    latest(future, 3)
    remove_worker(client, 1)
    latest(future, 2)
    add_worker(client, 1)
    latest(future, 3)
    Event("enough").set()
    assert future.result() == [2] * 3


def hang_here(rank):
    while not rank.cancelled:
        time.sleep(0.01)


def test_a_stall_names_the_rank_and_carries_the_stacks(client):
    def work(rank):
        rank.barrier()
        if rank.index == 1:
            hang_here(rank)
        rank.barrier()

    with reserve(3, stall_timeout="500ms") as gang:
        with pytest.raises(StalledError, match=f"^rank 1 on {gang.workers[1]} made no") as caught:
            gang.run(work)
        assert "hang_here" in str(caught.value)
        assert caught.value.ranks == [1]
        assert ["hang_here" in stack for stack in caught.value.stacks] == [False, True, False]
        assert gang.run(lambda rank: rank.index) == [0, 1, 2]


def test_a_stall_is_retried(client):
    def work(rank):
        if rank.attempt == 0:
            hang_here(rank)
        return rank.attempt

    assert submit_gang(work, size=2, retries=1, stall_timeout=1).result() == [1, 1]


@pytest.mark.parametrize("sign", ["barrier", "report"])
def test_a_ranks_activity_reaches_the_watch_for_stalls(client, sign):
    """tests/unit/test_stall_rules.py has what follows from it."""

    def work(rank):
        Event("begun").set()
        Event("sign").wait()
        rank.barrier() if sign == "barrier" else rank.report({})
        Event("enough").wait()

    job = submit_gang(work, size=2, stall_timeout=8)
    Event("begun").wait()
    hub = client.cluster.scheduler.plugins[PLUGIN_NAME]
    heard = hub.service(ReportService).activity(hub.service(LeaseService).find(job.id)).heard
    until(lambda: len(heard) == 2)
    before = time.monotonic()
    Event("sign").set()
    until(lambda: min(heard.values()) > before)
    Event("enough").set()
    assert job.result() == [None, None]


@pytest.mark.slow
def test_a_slow_import_is_no_stall_even_for_the_peers(client, tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import time; time.sleep(2.5)")
    monkeypatch.syspath_prepend(tmp_path)

    def work(rank):
        if rank.index == 0:
            __import__("slow_library")
            time.sleep(0.4)
            (tmp_path / "ready").touch()
        until((tmp_path / "ready").exists)

    assert submit_gang(work, size=2, stall_timeout=1.5).result() == [None, None]


def test_a_slow_checkpoint_is_no_stall(client, tmp_path, monkeypatch):
    from dask_gang._storage.runs import RunFolder

    commit = RunFolder.commit
    monkeypatch.setattr(RunFolder, "commit", lambda *a: threading.Event().wait(1.5) or commit(*a))
    future = submit_gang(
        lambda r: r.report({}, checkpoint=1), size=1, stall_timeout=0.5, path=tmp_path
    )
    assert future.result() == [None]


def test_status_names_a_rank_that_is_always_late(client):
    def work(rank):
        while not rank.cancelled:
            time.sleep(0.05 * (rank.index == 2))
            rank.barrier()

    future = submit_gang(work, size=3)
    now = until(lambda: (now := status()).runs and now)
    assert now.runs[0].late_rank == 2
    assert now.runs[0].reason.startswith("rank 2 on ")
    assert any("is slow" in (holder.reason or "") for holder in now.holders)
    future.cancel()


def test_a_preempted_run_gives_way_at_its_checkpoint_and_loses_no_step(client):
    def work(rank):
        step = rank.checkpoint or 0
        while not rank.broadcast(rank.index == 0 and Event("enough").is_set()):
            step += 1
            is_due = rank.index == 0 and rank.preempted
            rank.report({"step": step, "size": rank.size}, checkpoint=step if is_due else None)
        return rank.attempt

    seen = []
    with dask.config.set({"gang.preemption.grace": "1h"}):
        future = submit_gang(work, size=4, preemptible=True, on_report=seen.append)
        latest(future, 4)
    with reserve(2, priority=1, timeout=30):
        assert future.checkpoint == len(future.reports)
        until(lambda: status().waiters)
    until(lambda: len(future.reports) > future.checkpoint)
    Event("enough").set()
    assert future.result() == [1] * 4
    until(lambda: seen == future.reports)
    assert [report["step"] for report in seen] == list(range(1, len(seen) + 1))


def test_a_run_without_checkpoints_starts_again_after_its_grace(client):
    def work(rank):
        rank.report({"size": rank.size})
        if rank.attempt == 0:
            hang_here(rank)
        return rank.attempt

    with dask.config.set({"gang.preemption.grace": "50ms"}):
        future = submit_gang(work, size=4, preemptible=True)
        latest(future, 4)
    with reserve(1, priority=1, timeout=30):
        pass
    assert (future.result(), len(future.reports)) == ([1] * 4, 1)


def test_a_run_inside_a_preempted_gang_ends_with_it(client, threads):
    with pytest.raises(PreemptedError), reserve(4, preemptible=True):
        future = submit_gang(until_told, size=2)
        latest(future, 2)
        urgent = threads.submit(lambda: submit_gang(lambda rank: 1, size=1, priority=1).result())
        assert isinstance(future.exception(), PreemptedError)
    assert urgent.result() == [1]
