"""Nothing stays held or queued after its owner is gone, and a live owner keeps what it has."""

import ctypes
import signal

import pytest
from cases import slow
from clusters import PATIENCE, addresses, other_client, python, until
from distributed import Client, Event
from leases import is_empty, kill, queue_up

from dask_gang import GangError, LeaseLostError, MultiLock, reserve, status
from dask_gang._runtime.waiting import block_thread

HOLD = """
    from dask_gang import LeaseLostError, MultiLock
    try:
        with MultiLock("a", ttl={ttl}):
            print("held")
            sys.stdin.readline()
    except LeaseLostError as error:
        print(error)
    else:
        print("kept")
"""


def test_killed_client_frees_its_lock(client, threads):
    with other_client(client, HOLD.format(ttl=None)) as holder:
        assert holder.stdout.readline() == "held\n"
        waiting = queue_up(threads, MultiLock("a").acquire)
        assert f"pid {holder.pid}" in status().holders[0].owner
        holder.kill()
        until(lambda: len(client.cluster.scheduler.clients) == 2)  # With "fire-and-forget".
        assert not status().waiters, "the grant comes in the same step as the client's removal"
        assert waiting.result()


@pytest.mark.parametrize("how", [slow(signal.SIGKILL), signal.SIGINT])
def test_killed_or_interrupted_waiter_leaves_the_queue(client, how):
    source = """
        from dask_gang import MultiLock
        lock = MultiLock(["a", "b"])
        try:
            lock.acquire()
        except KeyboardInterrupt:
            print(lock.locked())
            sys.stdin.readline()
    """
    holder = MultiLock("a")
    holder.acquire()
    with other_client(client, source) as waiter:
        until(lambda: status().waiters)
        waiter.send_signal(how)
        until(lambda: not status().waiters)
        assert waiter.stdout.readline() == ("False\n" if how == signal.SIGINT else "")
        holder.release()
        assert is_empty()


def test_interrupt_that_crosses_the_grant(client, monkeypatch):
    def interrupted(subscribe):
        block_thread(subscribe)
        raise KeyboardInterrupt

    lock = MultiLock("a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dask_gang._runtime.clients.block", interrupted)
        lock.acquire()
    assert not lock.locked()
    assert is_empty()


def hold_until_go(then):
    MultiLock("a").acquire()
    Event("held").set()
    Event("go").wait()
    return then()


def test_death_of_the_holding_tasks_worker(process_client, threads):
    worker = addresses(process_client)[0]
    task = process_client.submit(hold_until_go, int, workers=[worker])
    Event("held").wait()
    waiting = queue_up(threads, MultiLock("a").acquire)
    kill(process_client, worker)
    assert waiting.result()
    assert not task.done()


def test_closing_of_an_in_process_worker_that_shares_our_client(client, threads):
    worker = addresses(client)[0]
    task = client.submit(hold_until_go, int, workers=[worker])
    Event("held").wait()
    waiting = queue_up(threads, MultiLock("a").acquire)
    client.sync(client.scheduler.unregister, address=worker, stimulus_id="evict", close=False)
    assert waiting.result()
    assert not task.done()
    Event("go").set()


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("ending", ["returns", "fails", "is cancelled"])
def test_task_gives_back_its_lock_when_its_code_stops(client, threads, ending, registered):
    if registered:
        reserve().acquire().release()
    task = client.submit(hold_until_go, (lambda: 1 / 0) if ending == "fails" else int)
    Event("held").wait()
    waiting = queue_up(threads, MultiLock("a").acquire)
    if ending == "is cancelled":
        task.cancel()
        workers = client.cluster.workers.values()
        until(lambda: any(t.state == "cancelled" for w in workers for t in w.state.tasks.values()))
        assert status().waiters, "its code still runs"
    Event("go").set()
    assert waiting.result()


@pytest.mark.slow
def test_holder_that_keeps_the_gil_keeps_its_lease(process_client):
    def hog():
        with MultiLock("a"):
            ctypes.PyDLL(None).sleep(3)
        return "kept"

    assert process_client.submit(hog).result() == "kept"


@pytest.mark.slow
@pytest.mark.parametrize(("ttl", "outcome"), [(None, "kept"), (1, "not renewed")])
def test_frozen_holder_loses_its_lease_only_with_a_ttl(client, ttl, outcome):
    with other_client(client, HOLD.format(ttl=ttl)) as holder:
        assert holder.stdout.readline() == "held\n"
        token = status().holders[0].token
        assert not MultiLock("a").acquire(timeout=2), "renewals keep it past its ttl"
        holder.send_signal(signal.SIGSTOP)
        lock = MultiLock("a")
        assert lock.acquire(timeout=PATIENCE if ttl else 1) is bool(ttl)
        assert not ttl or lock.token > token
        holder.send_signal(signal.SIGCONT)
        assert outcome in holder.communicate("\n")[0]


@pytest.mark.slow
def test_restart_wakes_waiters_and_ends_leases(process_client, threads):
    with pytest.raises(LeaseLostError, match="restarted"), MultiLock("a"):
        waiting = queue_up(threads, MultiLock("a").acquire)
        process_client.restart()
    with pytest.raises(GangError, match="restarted"):
        waiting.result()
    with reserve(2), MultiLock("a"):
        assert len(status().holders) == 2


def test_closing_the_client_wakes_its_waiters(client, threads):
    MultiLock("a").acquire()
    other = Client(client.scheduler.address, set_as_default=False)
    held = MultiLock("b", other)
    held.acquire()
    waiting = [queue_up(threads, MultiLock("a", other).acquire) for _ in range(3)]
    other.close()
    for call in [*(future.result for future in waiting), held.release, held.acquire]:
        with pytest.raises(GangError, match="client was closed"):
            call()
    until(lambda: len(status().holders) == 1 and not status().waiters)


@pytest.fixture
def scheduler_process():
    source = """
        import asyncio, distributed
        async def main():
            async with distributed.Scheduler(
                host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0", preload=["dask_gang"]
            ) as scheduler:
                print(scheduler.address, "dask-gang" in scheduler.plugins)
                await scheduler.finished()
        asyncio.run(main())
    """
    with python(source) as process:
        address, preloaded = process.stdout.readline().split()
        assert preloaded == "True"
        with Client(address, timeout=5):
            yield process


def test_death_of_the_scheduler_wakes_waiters(scheduler_process, threads):
    holder = MultiLock("a")
    holder.acquire()
    waiting = queue_up(threads, MultiLock("a").acquire)
    scheduler_process.kill()
    for call in (waiting.result, holder.release):
        with pytest.raises(GangError, match="scheduler was lost"):
            call()


@pytest.mark.slow
def test_timeout_holds_with_a_frozen_scheduler(scheduler_process, monkeypatch):
    monkeypatch.setattr("dask_gang._leases.client._SCHEDULER_SLACK", 0.1)
    assert is_empty()
    scheduler_process.send_signal(signal.SIGSTOP)
    assert not MultiLock("a").acquire(timeout=0.1)
    scheduler_process.send_signal(signal.SIGCONT)
    assert is_empty()
