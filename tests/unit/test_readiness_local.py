"""Readiness and callbacks for what needs no cluster."""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
from functools import partial

import dask.array as da
import pandas as pd
import pytest
from clusters import PATIENCE, until
from waitables import LAZY, finished

from dask_gang import GangError, is_ready, on_done, ready
from dask_gang._readiness.threads import Threads
from dask_gang._runtime.loops import post


def test_asyncio_futures_on_this_loop_and_from_another_thread():
    async def main():
        future = asyncio.get_running_loop().create_future()
        elsewhere = await asyncio.to_thread(on_done, future, lambda f: f.result())
        waiting = asyncio.create_task(ready([future]))
        assert not is_ready(future)
        future.set_result(3)
        await waiting
        assert await elsewhere == 3
        return asyncio.get_running_loop().create_future()

    with pytest.raises(GangError, match=r"event loop .*closed"):
        on_done(asyncio.run(main()), print)


def test_plain_values_are_ready():
    cycle = []
    cycle.append(cycle)
    deep = finished()
    for _ in range(10_000):
        deep = [deep]
    for value in (None, 1, "text", b"", [], {}, object(), da.Array, pd.Series([1]), cycle, deep):
        assert is_ready(value) is True
        assert on_done(value, id).result(PATIENCE) == id(value)
        assert asyncio.run(ready(value)) is value


@pytest.mark.parametrize("kind", LAZY)
def test_an_unpersisted_collection_is_an_error(kind):
    x = LAZY[kind]()
    for check in (is_ready, partial(on_done, callback=print), lambda x: asyncio.run(ready(x))):
        with pytest.raises(ValueError, match="Persist it"):
            check([concurrent.futures.Future(), x])


def test_threads_are_bounded_and_end():
    def ours():
        return [t for t in threading.enumerate() if t.name == "dask-gang callbacks"]

    release = threading.Event()
    handles = [on_done(1, lambda _: release.wait(PATIENCE)) for _ in range(100)]
    until(lambda: sum(handle.running() for handle in handles) == 16)
    assert len(ours()) == 16
    assert not handles[0].cancel() and handles.pop().cancel()
    release.set()
    assert all(handle.result(PATIENCE) for handle in handles)
    until(lambda: not ours())


def test_no_job_is_stranded_by_a_thread_that_ends(monkeypatch):
    monkeypatch.setattr("dask_gang._readiness.threads._LINGER", 1e-5)
    threads, ran = Threads(2, "test"), queue.SimpleQueue()
    for n in range(3000):
        threads.post(partial(ran.put, n))
        assert ran.get(timeout=PATIENCE) == n


def test_ctrl_c_in_a_loop_strands_no_job():
    def interrupt():
        raise KeyboardInterrupt

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        ran = loop.create_future()
        post(loop, interrupt)
        post(loop, partial(ran.set_result, True))
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
        assert loop.run_until_complete(asyncio.wait_for(ran, PATIENCE))


def test_an_async_callback_whose_loop_has_closed_fails(logged_errors):
    future = concurrent.futures.Future()

    async def register(_):
        return on_done(future, register)

    handle = asyncio.run(register(None))
    future.set_result(None)
    with pytest.raises(GangError, match="has closed"):
        handle.result(PATIENCE)
    assert logged_errors.pop()


def test_exceptions_are_logged_and_kept(logged_errors):
    async def fails(x):
        raise KeyError("async")

    async def main():
        with pytest.raises(KeyError):
            await on_done(1, fails)

    asyncio.run(main())
    assert "fails failed" in logged_errors.pop()
    handle = on_done(0, lambda x: 1 / x)
    assert isinstance(handle.exception(PATIENCE), ZeroDivisionError)
    assert "ZeroDivisionError" in logged_errors.pop()
    assert repr(handle).endswith("<lambda>: failed>")


def test_stop_iteration_does_not_hang_whoever_awaits_the_handle(logged_errors):
    async def main():
        await asyncio.wait_for(on_done(iter([]), next), PATIENCE)

    with pytest.raises(GangError, match="StopIteration") as caught:
        asyncio.run(main())
    assert isinstance(caught.value.__cause__, StopIteration) and logged_errors.pop()


def test_registering_completing_and_cancelling_may_race():
    calls = []
    futures = [concurrent.futures.Future() for _ in range(5000)]
    completer = threading.Thread(target=lambda: [f.set_result(None) for f in futures])
    completer.start()
    handles = [on_done(future, calls.append) for future in reversed(futures)]
    cancelled = sum(handle.cancel() for handle in handles[::2])
    completer.join()
    assert not concurrent.futures.wait(handles, PATIENCE).not_done
    assert len(calls) == len(set(calls)) == len(futures) - cancelled


def test_the_same_future_may_be_in_a_nest_twice():
    standard = concurrent.futures.Future()
    ours = on_done(standard, is_ready)
    handle = on_done([ours, ours, standard, standard], is_ready)
    standard.set_result(None)
    assert handle.result(PATIENCE) is True
