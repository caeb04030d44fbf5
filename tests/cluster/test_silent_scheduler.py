"""Calls after the scheduler has died or frozen."""

import signal
from contextlib import contextmanager

import dask
import pytest
from clusters import python, until
from distributed import Client

from dask_gang import GangError, MultiLock, Pool, force_release, reserve, status, submit_gang
from dask_gang._leases import client as lease_client

SCHEDULER = """
    import asyncio, distributed
    local = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0")
    async def main():
        async with distributed.Scheduler(port=0, **local) as s:
            print(s.address)
            await s.finished()
    asyncio.run(main())
"""


@contextmanager
def scheduler_and_client(timeout):
    with python(SCHEDULER) as scheduler:
        with Client(scheduler.stdout.readline().strip(), timeout=timeout) as client:
            try:
                yield scheduler, client
            finally:
                scheduler.kill()


@pytest.mark.slow
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_bounded_calls_end(monkeypatch, caplog, threads, fate, used):
    monkeypatch.setattr(lease_client, "_SCHEDULER_SLACK", 0.2)
    with scheduler_and_client(30 if fate == signal.SIGKILL else 4) as (scheduler, client):
        if used:
            status()
        scheduler.send_signal(fate)
        if fate == signal.SIGKILL:
            until(lambda: client.status == "connecting")
        silent = f"scheduler does not answer at {client.scheduler.address}"
        calls = [
            status,
            lambda: force_release("x"),
            reserve(1, timeout=0.1).acquire,
            lambda: submit_gang(print, size=1, timeout=0.1).result(),
        ]
        futures = [threads.submit(call) for call in calls]
        assert MultiLock("a").acquire(blocking=False) is False
        assert MultiLock("a").acquire(timeout=0.1) is False
        assert silent in caplog.text
        for future in futures:
            with pytest.raises(GangError, match=silent):
                future.result(20)
        if fate == signal.SIGSTOP:
            scheduler.send_signal(signal.SIGCONT)
            now = status()
            assert not now.holders and not now.waiters


@pytest.mark.slow
def test_unbounded_calls_end_when_the_client_gives_up(threads):
    with scheduler_and_client(3) as (scheduler, client):
        scheduler.kill()
        until(lambda: client.status == "connecting")
        lost = f"scheduler at {client.scheduler.address} was lost"
        calls = MultiLock("a").acquire, reserve(1).acquire, lambda: Pool(dict)
        for future in [threads.submit(call) for call in calls]:
            with pytest.raises(GangError, match=lost):
                future.result(20)


def test_unbounded_calls_outlast_a_freeze_and_tell_of_it(caplog, threads):
    with dask.config.set({"gang.log-after": 1}), scheduler_and_client(30) as (scheduler, _):
        (lock := MultiLock("a")).acquire()
        scheduler.send_signal(signal.SIGSTOP)
        release = threads.submit(lock.release)
        until(lambda: "the scheduler does not answer" in caplog.text)
        scheduler.send_signal(signal.SIGCONT)
        release.result(20)
        assert not status().holders


@pytest.mark.parametrize("ending", ["await client.close()", "pass"])
@pytest.mark.slow
def test_closing_and_the_end_of_the_program_give_up_a_hand_over(ending):
    source = f"""
        import asyncio, logging, os, signal, sys, threading, distributed, dask_gang
        from dask_gang._runtime import clients

        async def main():
            client = await distributed.Client(sys.argv[1], asynchronous=True, timeout=2)
            await dask_gang.status()
            os.kill(int(sys.argv[2]), signal.SIGSTOP)
            dask_gang.submit_gang(print, size=1, detach=True)
            {ending}

        clients._SLOW_CLOSING = 0.5
        logging.getLogger("dask_gang").addHandler(logging.StreamHandler(sys.stdout))
        threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(main(), loop).result()
    """
    with python(SCHEDULER) as scheduler:
        with python(source, scheduler.stdout.readline().strip(), str(scheduler.pid)) as owner:
            said = owner.communicate(timeout=60)[0]
    assert "Closing the client waits for the hand-over of job-" in said
    assert "The client closes without the hand-over of job-" in said
    assert owner.returncode == 0
