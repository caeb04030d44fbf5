"""Ctrl-C ends a call at any moment, leaves nothing held, and leaves the client working."""

import contextvars
import threading
import uuid

import pytest
from cases import slow
from clusters import PATIENCE, other_client, python, until
from leases import is_empty

import dask_gang
from dask_gang._readiness import callbacks
from dask_gang._readiness.polling import _Poller
from dask_gang.trials import TrialRunner


@pytest.fixture
def client(shared_client):
    return shared_client


MISSED_SIGNAL = """
    import signal, sys, threading
    from dask_gang._runtime.future import Future

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(1000)  # So the other thread runs only once this one sleeps.
    (go := threading.Lock()).acquire()

    def receive_signal():
        go.acquire()
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    future = Future()
    threading.Thread(target=receive_signal).start()
    try:
        go.release()
        future.result({timeout})
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize("timeout", [None, slow(10 * PATIENCE)])
def test_a_signal_that_does_not_wake_the_main_thread_still_ends_its_wait(timeout):
    with python(MISSED_SIGNAL.format(timeout=timeout)) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "interrupted\n"


SLOW_HANDLER = """
    import signal, time
    from dask_gang._runtime.waiting import block_thread

    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.25))
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    block_thread(lambda wake: int, 0.15)
    print("timed out")
"""


@pytest.mark.slow
def test_a_timeout_that_passes_during_a_signal_handler_ends_the_wait():
    with python(SLOW_HANDLER) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "timed out\n"


def lock(_):
    def hold():
        with taken:
            pass

    taken = dask_gang.MultiLock(["a"])
    yield hold
    until(is_empty)


def gang(_):
    def run():
        with reserved:
            reserved.run(id)

    reserved = dask_gang.reserve(2)
    yield run
    until(is_empty)
    run()
    assert is_empty()


def lock_release(_):
    (taken := dask_gang.MultiLock(["a"])).acquire()
    yield lambda: taken.release()
    until(is_empty)


def gang_release(_):
    reserved = dask_gang.reserve(2).acquire()
    yield lambda: reserved.release()
    until(is_empty)


def job(_):
    yield lambda: dask_gang.submit_gang(id, size=2).result()
    until(is_empty)


def callback(_):
    callbacks._threads.cache_clear()  # So that the call has to start a thread.
    callbacks._threads()
    yield lambda: dask_gang.on_done([], len).result()
    assert dask_gang.on_done([], len).result() == 0


def polling(_):
    poller, polled = _Poller(), threading.Event()
    yield lambda: poller.add(lambda: True, int)
    poller.add(lambda: True, polled.set)
    assert polled.wait(PATIENCE)


def pool(_):
    with dask_gang.Pool(str, size=1) as actors:
        yield lambda: actors.map("join", ["ab"])
        assert actors.map("join", ["cd"]) == ["cd"]


def trials(folder):
    path = f"{folder}/{uuid.uuid4()}"
    runner = TrialRunner(len, metric="loss", search=[{"a": 1}], path=path)
    yield lambda: runner.run()
    with TrialRunner.restore(path, len, search=[{"a": 1}]) as restored:
        restored.run()
        assert [trial.results for trial in restored.trials] == [[{"loss": 1}]]
    until(is_empty)


def trials_close(folder):
    path = f"{folder}/{uuid.uuid4()}"
    runner = TrialRunner(len, metric="loss", path=path)
    yield lambda: runner.close()
    TrialRunner.restore(path, len).close()


SCENES = [gang, lock_release, gang_release, job, callback, polling, pool, trials, trials_close]


@pytest.mark.parametrize("scene", [lock, *map(slow, SCENES)])
def test_ctrl_c_at_each_moment_of_a_call(client, tmp_path, scene):
    source = f"""
        from interrupts import at_each_moment
        from test_ctrl_c import {scene.__name__} as scene
        for call in scene({str(tmp_path)!r}):
            call()  # The first call imports and connects.
        print(at_each_moment(lambda: scene({str(tmp_path)!r})))
        client.close()
    """
    with other_client(client, source) as process:
        assert int(process.communicate(timeout=3 * PATIENCE)[0]) > 5


@pytest.mark.parametrize("make", [lambda: dask_gang.MultiLock(["a"]), lambda: dask_gang.reserve(2)])
def test_release_makes_up_for_a_skipped_exit(client, make):
    def skip_an_exit():
        (held := make()).__enter__()
        held.release()
        assert is_empty()
        with held:
            assert not is_empty()
        assert is_empty()

    contextvars.copy_context().run(skip_an_exit)
