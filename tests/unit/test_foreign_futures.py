"""Readiness, `wait`, `as_completed` and `schedule` over what other libraries call a future."""

import asyncio
import concurrent.futures
import dataclasses
import gc
import subprocess
import sys
import threading
import types
import weakref
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest
from clusters import PATIENCE, until
from waitables import LAZY, finished, results

from dask_gang import WorkerLostError, as_completed, is_ready, on_done, schedule, wait


class Promise:
    """It takes no attribute and no weak reference, like a future that is written in C."""

    __slots__ = ("callbacks", "inner")

    def __init__(self):
        self.inner = concurrent.futures.Future()
        self.callbacks = 0

    def done(self):
        return self.inner.done()

    def add_done_callback(self, callback):
        self.callbacks += 1
        self.inner.add_done_callback(lambda _: callback(self))

    def result(self):
        return self.inner.result(0)


class Ticket:
    def __init__(self):
        self.inner = concurrent.futures.Future()

    def done(self):
        return self.inner.done()

    def result(self):
        return self.inner.result(0)


class DeviceEvent(Ticket):
    done = None
    query = Ticket.done
    synchronize = Ticket.result


@dataclasses.dataclass
class Record:
    field: object
    other: object = None


def wrapped(kind, nest=lambda x: x):
    future = kind()
    return nest(future), lambda: future.inner.set_result(7)


def namespace():
    inner = concurrent.futures.Future()
    x = types.SimpleNamespace(done=inner.done, add_done_callback=inner.add_done_callback)
    return x, lambda: inner.set_result(7)


def async_result():
    gate, pool = threading.Event(), ThreadPool(1)
    result = pool.apply_async(lambda: gate.wait(PATIENCE) and 7)
    pool.close()
    return result, gate.set


def process():
    child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    return child, lambda: (child.stdin.write(b"\n"), child.stdin.close())


KINDS = {
    "callbacks": lambda: wrapped(Promise),
    "no callbacks": lambda: wrapped(Ticket),
    "event": lambda: wrapped(DeviceEvent),
    "dataclass": lambda: wrapped(Promise, lambda x: [Record({"a": Record(x)})]),
    "namespace": namespace,
    "async result": async_result,
    "process": process,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_waited_for(kind):
    x, finish = KINDS[kind]()
    handle, (item,) = on_done(x, is_ready), schedule([lambda _: x], ["worker"])
    assert not is_ready(x) and wait([x], timeout=0.02) == ([], [x])
    assert not handle.done() and not item.done()
    finish()
    assert wait([x], timeout=PATIENCE) == ([x], []) and handle.result(PATIENCE) is True
    has_value = kind in ("callbacks", "no callbacks", "async result")
    assert item.result(PATIENCE) == (7 if has_value else x)


def test_lookalikes_and_records_of_anything_are_ready():
    @dataclasses.dataclass
    class Step:
        result: int = 1
        done: bool = False

    cycle = Record(None)
    cycle.field = [cycle]
    lazy = Record([LAZY["array"]()], (n for n in range(2)))
    for value in (Step(), Step, Promise, mock.Mock(), cycle, lazy, threading.Event()):
        assert is_ready(value) is True


def test_waits_that_time_out_leave_one_callback_and_no_thread():
    def polling():
        return [t for t in threading.enumerate() if t.name == "dask-gang polling"]

    promise, tickets = Promise(), [Ticket() for _ in range(50)]
    for _ in range(5):
        assert not wait([promise, *tickets], count=1, timeout=0.001).done
    assert promise.callbacks == 1 and len(polling()) == 1
    gone = weakref.ref(tickets[0])
    del tickets
    until(lambda: not polling())
    assert gone() is None


def test_schedule_keeps_only_a_buffer_of_foreign_futures_in_flight():
    promises = []

    def start(worker):
        promises.append(Promise())
        return promises[-1]

    futures = schedule([start] * 4, ["worker"], buffer=2)
    until(lambda: len(promises) == 2)
    promises[1].inner.set_exception(KeyError())
    assert isinstance(futures[1].exception(PATIENCE), KeyError)
    until(lambda: len(promises) == 3)
    assert futures[3].cancel()


def test_a_broken_executor_gets_no_more_items():
    class Broken(concurrent.futures.Executor):
        def submit(self, *args):
            raise concurrent.futures.BrokenExecutor("a process died")

    work = [lambda executor, n=n: executor.submit(abs, n) for n in range(20)]
    with concurrent.futures.ThreadPoolExecutor(1) as healthy:
        first, *rest = schedule(work, [Broken(), healthy])
        assert results(rest) == list(range(1, 20))
    assert isinstance(first.exception(), concurrent.futures.BrokenExecutor)
    with pytest.raises(WorkerLostError, match=r"none of the workers.*a process died"):
        schedule(work, [Broken()])[-1].result(PATIENCE)


def test_an_executor_that_was_shut_down_gets_no_more_items():
    work = [lambda executor, n=n: executor.submit(abs, n) for n in range(20)]
    (ended := concurrent.futures.ThreadPoolExecutor(1)).shutdown()
    with concurrent.futures.ThreadPoolExecutor(1) as healthy:
        assert results(schedule(work, [ended, healthy])[1:]) == list(range(1, 20))


def test_wait_gives_lists_in_order_and_raises_no_items_error():
    a, b, c = (concurrent.futures.Future() for _ in range(3))
    c.set_exception(KeyError())
    assert wait(iter([a, b, c, 5]), count=2) == ([c, 5], [a, b])
    b.add_done_callback(lambda _: a.cancel())
    on_done(c, lambda _: b.set_result(1))
    assert wait([c, [a, b], b]) == ([c, [a, b], b], [])
    assert wait([]) == ([], []) and wait(a).done == [a] and wait({a: "name"}).done == [a]


def test_as_completed_follows_the_finishes_and_lets_go():
    futures = [concurrent.futures.Future() for _ in range(4)]
    stream = as_completed([*futures, futures[2]], timeout="50ms")
    for index in (2, 0, 3):
        futures[index].set_result(index)
    assert [next(stream).result() for _ in range(4)] == [2, 2, 0, 3]
    gone = weakref.ref(futures.pop())
    assert gone() is None
    with pytest.raises(TimeoutError, match="1 of 5 items"):
        next(stream)
    futures[1].set_result(1)
    assert list(stream) == [futures[1]]


def test_a_dropped_iterator_stops_watching():
    gc.disable()
    try:
        gone = weakref.ref(ticket := Ticket())
        as_completed([ticket])
        del ticket
        until(lambda: gone() is None)
    finally:
        gc.enable()


def test_coroutines_await_both():
    async def main():
        slow, fast = (asyncio.get_running_loop().create_future() for _ in range(2))
        asyncio.get_running_loop().call_soon(fast.set_result, 1)
        assert await wait([slow, fast], count=1) == ([fast], [slow])
        assert await wait([slow], timeout=0.01) == ([], [slow])
        assert (await wait([plain := finished()])).done == [plain]
        with pytest.raises(TypeError, match="async for"):
            next(as_completed([slow]))
        asyncio.get_running_loop().call_soon(slow.set_result, 2)
        assert [future.result() async for future in as_completed([slow, fast])] == [1, 2]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (5, {}, "must be a list"),
        ("ab", {}, "must be a list"),
        ({"a": finished()}, {}, r"values\(\)"),
        ([1], {"count": 2}, "only 1 item"),
        ([1], {"count": -1}, "count .*at least 0"),
        ([1], {"timeout": "soon"}, "timeout must be"),
        (LAZY["frame"](), {}, "Persist it"),
    ],
)
def test_bad_arguments(items, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wait(items, **options)
