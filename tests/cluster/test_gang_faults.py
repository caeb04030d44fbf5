"""Gangs fail as one, and a worker is handed on only when its old rank has stopped."""

import signal
import threading
import time
import traceback

import dask
import distributed
import pytest
from cases import slow
from clusters import PATIENCE, addresses, other_client, start_cluster, until, until_async
from distributed import Client, Event, Queue, wait
from leases import is_empty, kill, queue_up, where

from dask_gang import (
    GangError,
    MultiLock,
    WorkerLostError,
    force_release,
    reserve,
    status,
    submit_gang,
)
from dask_gang._dask import retiring
from dask_gang._hosting.scheduler import HostingService


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()

    def __reduce__(self):
        raise TypeError("no")


def arrive(rank):
    rank.barrier()
    Event("running").set()


def ignore_cancel(rank):
    arrive(rank)
    Event("stop").wait()


def heed_cancel(rank):
    arrive(rank)
    until(lambda: rank.cancelled)


def states():
    return [entry.state for entry in status().holders]


def test_first_exception_reaches_the_caller(client):
    def fail_deep_down():
        raise KeyError("the cause")

    def work(rank):
        try:
            rank.barrier()  # A rank that has not begun when its peer fails is never called.
            if rank.index == 1:
                fail_deep_down()
            rank.barrier()
        except GangError as error:
            Queue("peers").put([rank.cancelled, str(error)])
        raise RuntimeError("a follow-on error")

    with reserve(3) as gang:
        with pytest.raises(KeyError, match="the cause") as caught:
            gang.run(work)
        assert gang.run(where) == gang.workers
    assert "fail_deep_down" in "".join(traceback.format_tb(caught.value.__traceback__))
    [note] = caught.value.__notes__
    assert "rank 1" in note and gang.workers[1] in note
    for cancelled, text in Queue("peers").get(batch=2):
        assert cancelled and "rank 1" in text and "KeyError" in text


@pytest.mark.parametrize(
    ("error", "text"),
    [(SystemExit, "SystemExit"), (StopIteration, "StopIteration"), (Unpicklable, "holds a lock")],
)
def test_awkward_exceptions(client, error, text):
    def work(rank):
        raise error

    with pytest.raises(GangError, match=text):
        submit_gang(work, size=2).result()
    until(is_empty)


@pytest.mark.parametrize("returns_first", [True, False])
def test_rank_that_leaves_its_peers_in_a_collective(client, returns_first):
    def work(rank):
        if rank.index == 0 and not returns_first:
            until(lambda: any("barrier" in (entry.reason or "") for entry in status().holders))
        if rank.index == 1:
            if returns_first:
                until(lambda: "dask-gang-rank-0" not in [t.name for t in threading.enumerate()])
            rank.barrier()

    with pytest.raises(GangError, match=r"rank 0 on \S+ returned.*rank 1 on \S+ in barrier"):
        submit_gang(work, size=2).result()


class XGBoostError(ValueError):
    pass


def test_trainer_gets_the_cause_although_a_peers_error_comes_first(client):
    def culprit():
        Event("peer has failed").wait()
        raise KeyError("the cause")

    def peer():
        raise XGBoostError("[socket.h:89] Connection reset by peer")

    with reserve(2) as gang, pytest.raises(KeyError, match="the cause") as caught:
        with distributed.MultiLock(gang.workers):  # As XGBoost does it.
            pairs = zip([peer, culprit], gang.workers, strict=True)
            ranks = [client.submit(fn, workers=[worker]) for fn, worker in pairs]
            try:
                ranks[0].result()
            finally:
                Event("peer has failed").set()
    [note] = caught.value.__notes__
    assert "the rank" in note and gang.workers[1] in note


def test_different_collectives(client):
    with pytest.raises(GangError, match="different collectives") as caught:
        submit_gang(lambda r: r.allgather(1) if r.index else r.barrier(), size=2).result()
    assert all(s in str(caught.value) for s in ("rank 0", "barrier()", "rank 1", "allgather()"))


def test_member_dies_during_the_job(process_client, threads):
    with reserve(2) as gang:
        running = threads.submit(gang.run, heed_cancel)
        Event("running").wait()
        kill(process_client, gang.workers[1])
        with pytest.raises(WorkerLostError, match=gang.workers[1]):
            running.result()
    until(is_empty)
    assert submit_gang(lambda rank: rank.allreduce(1), size=2).result() == [2, 2]


@pytest.mark.slow
def test_member_dies_before_the_job_and_a_request_names_it(process_client, threads):
    with pytest.raises(WorkerLostError) as caught, reserve(2) as gang:
        victim = gang.workers[0]
        named = queue_up(threads, reserve(workers=[victim]).acquire)
        one_of = queue_up(threads, reserve(1, workers=gang.workers).acquire)
        kill(process_client, victim)
        with pytest.raises(WorkerLostError, match=victim):
            named.result()
        assert one_of.result().workers == gang.workers[1:]
    assert victim in str(caught.value)


def test_waiter_is_not_granted_the_worker_whose_death_freed_it(client, threads):
    victim, *others = addresses(client)
    for workers in ([victim], others):
        reserve(workers=workers).acquire()
    waiting = queue_up(threads, reserve(1).acquire)
    client.sync(client.scheduler.unregister, address=victim, stimulus_id="evict")
    (holder,) = status().holders
    assert not waiting.done()
    force_release(holder.id)
    assert waiting.result().workers[0] in others


@pytest.mark.slow
def test_pinned_task_fails_with_its_gang_but_data_is_recomputed(process_client):
    with reserve(2) as gang:
        data = process_client.submit(abs, -3, workers=gang.workers, allow_other_workers=True)
        wait(data)
        pinned = process_client.submit(
            lambda _: Event("running").set() or Event("stop").wait(), data, workers=gang.workers[:1]
        )
        follower = process_client.submit(where, pinned, workers=gang.workers[1:])
        Event("running").wait()
        kill(process_client, gang.workers[0])
        for future in (pinned, follower):
            with pytest.raises(WorkerLostError, match=gang.workers[0]):
                future.result()
        with pytest.raises(WorkerLostError):
            process_client.submit(where)
    assert data.result() == 3


@pytest.mark.slow
@pytest.mark.parametrize("gang_ends_first", [False, True])
def test_finished_pinned_task_fails_when_its_result_is_lost(process_client, gang_ends_first):
    gang = reserve(2).acquire()
    with gang.use():
        lost, kept = (process_client.submit(where, w, workers=[w]) for w in gang.workers)
    wait([lost, kept])
    if gang_ends_first:
        force_release(status().holders[0].id)
    kill(process_client, gang.workers[0])
    with pytest.raises(WorkerLostError, match=gang.workers[0]):
        lost.result(timeout=PATIENCE)
    assert kept.result() == gang.workers[1]


def test_retiring_a_member_loses_it(client):
    with pytest.raises(WorkerLostError, match="was retired"), reserve(2) as gang:
        client.retire_workers(gang.workers[:1])
        gang.run(where)


def test_retries_rerun_every_rank(process_client):
    def work(rank):
        Queue("starts").put([rank.attempt, rank.index])
        rank.barrier()
        if (rank.attempt, rank.index) == (0, 1):
            raise ValueError("once")
        if (rank.attempt, rank.index) == (1, 0):
            signal.raise_signal(signal.SIGKILL)
        return rank.allreduce(rank.attempt)

    assert submit_gang(work, retries=2).result() == [4, 4]
    assert sorted(map(tuple, Queue("starts").get(batch=True))) == [
        (attempt, index) for attempt in range(3) for index in range(2)
    ]
    with pytest.raises(ZeroDivisionError):
        submit_gang(lambda rank: 1 / 0, retries=1).result()


def test_retry_on_a_named_worker_that_died_reports_the_death(process_client):
    worker = addresses(process_client)[0]
    future = submit_gang(lambda r: signal.raise_signal(signal.SIGKILL), workers=[worker], retries=3)
    with pytest.raises(WorkerLostError, match=worker):
        future.result()


def test_cancel_drains_worker_by_worker(client):
    def work(rank):
        (ignore_cancel if rank.index else heed_cancel)(rank)

    first, second = addresses(client)[:2]
    future = submit_gang(work, workers=[first, second])
    Event("running").wait()
    assert future.cancel()
    assert submit_gang(where, workers=[first]).result() == [first]
    following = submit_gang(where, workers=[second])
    (waiter,) = until(lambda: status().waiters)
    assert "draining, rank 1 of job-" in waiter.reason
    assert [(entry.state, entry.names) for entry in status().holders] == [("draining", (second,))]
    Event("stop").set()
    assert following.result() == [second]


@pytest.mark.parametrize("stage", [slow("queued"), "running"])
def test_same_client_trains_again_after_ctrl_c(client, stage):
    source = """
        from dask_gang import reserve
        from test_gang_faults import ignore_cancel
        try:
            with reserve(4) as gang:
                gang.run(ignore_cancel)
        except KeyboardInterrupt:
            print("interrupted")
        with reserve(4) as gang:
            print(gang.run(lambda rank: rank.allreduce(1)))
    """
    blocker = reserve(1).acquire() if stage == "queued" else None
    with other_client(client, source) as other:
        until(lambda: status().waiters if blocker else Event("running").is_set())
        other.send_signal(signal.SIGINT)
        assert other.stdout.readline() == "interrupted\n"
        until(lambda: status().waiters)
        assert states() == ["held" if blocker else "draining"]
        blocker.release() if blocker else Event("stop").set()
        assert other.stdout.readline() == "[4, 4, 4, 4]\n"


def test_death_of_the_client_cancels_and_drains(client):
    source = """
        from dask_gang import submit_gang
        from test_gang_faults import ignore_cancel
        submit_gang(ignore_cancel, size=2).result()
    """
    with other_client(client, source):
        Event("running").wait()
    until(lambda: states() == ["draining"])
    Event("stop").set()
    until(is_empty)


def stuck(rank):
    arrive(rank)
    time.sleep(10 * PATIENCE)


def test_stuck_workers_are_restarted_and_keep_their_data():
    with (
        dask.config.set({"gang.drain.grace": "100ms"}),
        start_cluster(2, processes=True) as cluster,
        Client(cluster) as client,
    ):
        old = addresses(client)
        data = [client.scatter(f"only on {worker}", workers=[worker]) for worker in old]
        future = submit_gang(stuck)
        Event("running").wait()
        future.cancel()
        assert set(submit_gang(where, size=2).result()).isdisjoint(old)
        assert client.gather(data) == [f"only on {worker}" for worker in old]


@pytest.mark.slow
def test_worker_whose_rank_stops_during_its_restart_is_not_handed_on(monkeypatch):
    restarting, restart = threading.Event(), retiring.restart

    async def late_restart(scheduler, address):
        restarting.set()
        hosts = scheduler.plugins["dask-gang"].service(HostingService).hosts
        await until_async(lambda: not hosts)
        await restart(scheduler, address)

    monkeypatch.setattr(retiring, "restart", late_restart)
    with (
        dask.config.set({"gang.drain.grace": "100ms"}),
        start_cluster(1, processes=True) as cluster,
        Client(cluster) as client,
    ):
        old, future = addresses(client), submit_gang(ignore_cancel)
        Event("running").wait()
        future.cancel()
        following = submit_gang(where, size=1)
        restarting.wait()
        Event("stop").set()
        assert following.result() != old


@pytest.mark.parametrize(
    ("processes", "restart", "why"),
    [(False, True, "no nanny"), (True, False, "restart is off"), (True, True, "would lose 1")],
)
def test_quarantine(processes, restart, why):
    with (
        dask.config.set({"gang.drain.grace": "100ms", "gang.drain.restart": restart}),
        start_cluster(1, processes=processes) as cluster,
        Client(cluster) as client,
    ):
        workers, data = addresses(client), client.scatter("irreplaceable")
        future = submit_gang(ignore_cancel)
        Event("running").wait()
        future.cancel()
        until(lambda: states() == ["quarantined"])
        assert why in status().holders[0].reason
        following = submit_gang(where, size=1)
        assert "is quarantined" in until(lambda: status().waiters)[0].reason
        Event("stop").set()
        assert following.result() == workers
        assert data.result() == "irreplaceable"


@pytest.mark.slow
def test_quarantined_worker_is_restarted_once_another_can_take_its_data():
    with (
        dask.config.set({"gang.drain.grace": "100ms"}),
        start_cluster(1, processes=True) as cluster,
        Client(cluster) as client,
    ):
        (old,), data = addresses(client), client.scatter("irreplaceable")
        future = submit_gang(stuck)
        Event("running").wait()
        future.cancel()
        until(lambda: states() == ["quarantined"])
        cluster.scale(2)
        assert old not in submit_gang(where, size=2).result()
        assert data.result() == "irreplaceable"


def test_force_release_drains_first_and_then_gives_up(client):
    future = submit_gang(ignore_cancel, size=1, retries=3)
    Event("running").wait()
    force_release(status().holders[0].id)
    with pytest.raises(GangError, match="force_release"):
        future.result()
    assert states() == ["draining"]
    force_release(status().holders[0].id)
    assert is_empty()
    Event("stop").set()


@pytest.mark.parametrize("error", [True, False])
def test_pinned_task_is_drained_only_after_an_error(client, error):
    try:
        with reserve(1) as gang:
            task = client.submit(
                lambda: Event("running").set() or Event("stop").wait(), workers=gang.workers
            )
            Event("running").wait()
            if error:
                raise KeyError
    except KeyError:
        assert isinstance(task.exception(), GangError)
    assert MultiLock(gang.workers).acquire(blocking=False) is not error
    Event("stop").set()
    assert MultiLock(gang.workers).acquire() if error else task.result()
