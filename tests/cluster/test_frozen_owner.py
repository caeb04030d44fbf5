"""What waits for a client or a worker whose process has been stopped."""

import logging
import os
import re
import signal
import threading
import time
from contextlib import contextmanager

import pytest
from cases import slow
from clusters import PATIENCE, other_client, start_cluster, until
from distributed import Client, Event

from dask_gang import Pool, reserve, status
from dask_gang._channel.bootstrap import PLUGIN_NAME
from dask_gang._hosting import actor, owners

#: For a client in another process. ``pause()`` returns once that client has been frozen.
PRELUDE = """
import time, dask_gang
from distributed import Client, Event

def pause(address=sys.argv[1]):
    with Client(address, set_as_default=False) as own:
        Event("begun", own).set()
        Event("frozen", own).wait()
"""


@pytest.fixture(autouse=True)
def quick_silence(monkeypatch):
    monkeypatch.setattr(owners, "_INTERVAL", 0.05)
    monkeypatch.setattr(owners, "_PATIENCE", 0.2)


@contextmanager
def frozen_owner(client, source):
    """Run ``source`` in a client that is frozen while its code on a worker is in ``pause()``."""
    with other_client(client, PRELUDE + source) as owner:
        assert Event("begun").wait(60)
        owner.send_signal(signal.SIGSTOP)
        Event("frozen").set()
        yield owner


def thaw(owner):
    owner.send_signal(signal.SIGCONT)
    return owner.stdout.read()


def until_shown(words, silent_for=0):
    """Wait for a reason with these words, which also says for how long its owner is silent."""

    def is_shown(reason):
        silence = re.search(r"has not answered for ([\d.]+) s", reason)
        return words in reason and silence and float(silence[1]) >= silent_for

    until(lambda: any(is_shown(one.reason or "") for one in (*status().holders, *status().pools)))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("rank.report({}, checkpoint=1)", "owner to take its checkpoint"),
        slow("rank.report({'a': 'x' * 2**21})", "rank 0 waits for its owner to take its reports"),
        slow("return bytes(2**21)", "transfer of its result"),
    ],
)
def test_a_rank_is_shown_to_wait_and_has_not_stalled(client, step, words):
    source = f"""
def train(rank):
    pause()
    {step}

print(len(dask_gang.submit_gang(train, size=1, stall_timeout=2).result()))
"""
    with frozen_owner(client, source) as owner:
        until_shown(words, silent_for=3)
        assert thaw(owner) == "1\n"


@pytest.mark.slow
def test_a_trial_is_shown_to_wait_and_has_not_stalled(client):
    source = """
from dask_gang.trials import TrialRunner

def train(config, trial):
    pause()
    trial.report({"a": 1}, checkpoint=bytes(2**21))

runner = TrialRunner(train, metric="a", search=[{}], stall_timeout=2)
runner.run()
print(runner.trials[0].error, len(runner.trials[0].results))
"""
    with frozen_owner(client, source) as owner:
        until_shown("waits for the transfer of", silent_for=3)
        assert [one.idle for one in status().holders] == [0]
        assert thaw(owner) == "None 1\n"


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.slow
def test_the_timeout_of_a_pool_does_not_count_the_wait_for_its_owner(client, concurrency):
    source = f"""
import os, signal

class Maker:
    async def make(self, owner):
        os.kill(owner, signal.SIGSTOP)
        return bytes(2**21)

    def size(self, data):
        return len(data)

options = dict(size=1, isolation="process", timeout=1, concurrency={concurrency}, retries=0)
with dask_gang.Pool(Maker, **options) as pool:
    both = pool.submit("make", os.getpid()), pool.submit("size", bytes(2**25))
    print(len(both[0].result()), both[1].result())
"""
    with other_client(client, PRELUDE + source) as owner:
        until_shown("waits for its owner", silent_for=2)
        assert thaw(owner) == f"{2**21} {2**25}\n"


@pytest.mark.slow
def test_checkpoints_that_are_dropped_do_not_pile_up(client):
    source = """
def train(rank):
    rank.report({}, checkpoint=1)
    rank.barrier()
    pause()
    for _ in range(50):
        rank.report({}, checkpoint=1 if rank.index == 0 else None)

print(dask_gang.submit_gang(train, size=2).result())
"""
    with frozen_owner(client, source) as owner:
        until_shown("rank 0 waits for its owner to take its checkpoint")
        assert thaw(owner) == "[None, None]\n"


@pytest.mark.slow
def test_output_for_a_frozen_owner_is_dropped_with_a_notice_and_the_log_is_whole(client):
    source = """
import contextlib, io, re

def chatty(rank):
    pause()
    for _ in range(1900):
        print("x" * 1999)

with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
    job = dask_gang.submit_gang(chatty, size=4, isolation="process")
    job.result()
dropped = sum(map(int, re.findall(r"dropped (\\d+) lines? of output: this client", out.getvalue())))
line = "x" * 1999
print(dropped > 0, dropped + out.getvalue().count(line), job.logs().count(line))
"""
    with frozen_owner(client, source) as owner:
        until(lambda: not status().holders)
        peers = client.cluster.scheduler.plugins[PLUGIN_NAME].clients.values()
        assert all(peer._backlog.size < 2**23 for peer in peers)
        assert thaw(owner) == "True 7600 7600\n"


@pytest.mark.slow
def test_closing_does_not_wait_for_the_children_of_a_frozen_worker(caplog):
    def linger(rank):
        threading.Thread(target=time.sleep, args=[60]).start()

    with start_cluster(1, processes=True) as cluster, Client(cluster, timeout=2) as client:
        (pid,) = client.run(os.getpid).values()
        try:
            with reserve(1, isolation="process") as gang:
                gang.run(linger)
                os.kill(pid, signal.SIGSTOP)
            client.close()
        finally:
            os.kill(pid, signal.SIGCONT)
    assert "may not have ended: worker tcp://127.0.0.1" in caplog.text


@pytest.mark.slow
def test_a_pool_closes_though_a_worker_freezes_while_its_child_ends(threads, monkeypatch):
    class Lingering:
        def start(self, worker):
            def freeze():
                threading.main_thread().join()
                time.sleep(0.3)  # For the news that the child is ending.
                os.kill(worker, signal.SIGSTOP)

            threading.Thread(target=freeze, daemon=False).start()

    monkeypatch.setattr(actor, "_CLOSE_PATIENCE", 1)
    with start_cluster(1, processes=True) as cluster, Client(cluster) as client:
        (pid,) = client.run(os.getpid).values()
        pool = Pool(Lingering, isolation="process")
        pool.submit("start", pid).result()
        (closed,) = pool._supervisor._actors
        try:
            threads.submit(pool.close).result(PATIENCE / 3)
            assert closed._is_finishing and not closed._stopped.is_set()
        finally:
            os.kill(pid, signal.SIGCONT)


def test_closing_a_websocket_client_logs_nothing(caplog):
    logger = logging.getLogger("distributed.protocol.core")
    logger.addHandler(caplog.handler)
    try:
        with start_cluster(1, protocol="ws://") as cluster:
            for _ in range(3):
                with Client(cluster), reserve(1) as gang:
                    gang.run(id)
            until(lambda: not cluster.scheduler.plugins[PLUGIN_NAME].clients)
            assert not [one for one in caplog.records if one.levelno >= logging.WARNING]
    finally:
        logger.removeHandler(caplog.handler)
