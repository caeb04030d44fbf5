"""`schedule` over workers that need no cluster, and its balancer."""

import asyncio
import concurrent.futures
import queue
import sys
import threading
from collections import Counter
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial

import dask.array as da
import pytest
from cases import slow
from clusters import PATIENCE, until
from hypothesis import given
from hypothesis import strategies as st
from waitables import Echo, results

from dask_gang import GangError, schedule
from dask_gang._pool.balancer import Balancer


class Manual:
    """A worker whose futures the test completes."""

    def __init__(self):
        self.given = queue.Queue()

    def take(self, item):
        self.given.put((item, future := Future()))
        return future

    def next(self):
        return self.given.get(timeout=PATIENCE)


def takes(count):
    return [lambda worker, n=n: worker.take(n) for n in range(count)]


@pytest.mark.parametrize("buffer", [1, 2, 5])
def test_a_stalled_worker_holds_exactly_its_buffer(buffer):
    stalled = Manual()
    futures = schedule(takes(50), [stalled, Echo()], buffer)
    until(lambda: sum(future.done() for future in futures) == 50 - buffer)
    assert stalled.given.qsize() == buffer
    for _ in range(buffer):
        item, future = stalled.next()
        future.set_result(item)
    assert results(futures) == list(range(50))


def test_workers_take_turns_and_need_not_be_hashable_or_distinct():
    first, second = [], []
    futures = schedule(
        [lambda w, n=n: w.append(n) or Future() for n in range(9)], [first, second] * 2
    )
    until(futures[7].running)
    until(lambda: len(second) == 4)
    assert (first, second) == ([0, 2, 4, 6], [1, 3, 5, 7])


def test_it_returns_before_any_work_does():
    release = threading.Event()
    (future,) = schedule([lambda worker: release.wait(PATIENCE)], ["w"])
    assert isinstance(future, Future) and not future.done()
    release.set()
    assert future.result(PATIENCE) is True


def test_a_worker_may_complete_a_future_under_the_lock_of_its_submit():
    lock, worker = threading.Lock(), Manual()

    def submit(n, worker):
        with lock:
            return worker.take(n)

    futures = schedule([partial(submit, n) for n in range(200)], [worker])
    for _ in futures:
        item, future = worker.next()
        with lock:
            future.set_result(item)
    assert results(futures) == list(range(200))


@pytest.mark.parametrize("count", [5_000, slow(100_000)])
def test_many_finished_futures(count):
    assert results(schedule(takes(count), [Echo(), Echo()])) == list(range(count))


def test_only_the_failing_item_fails():
    def cancelled(worker):
        future = Future()
        future.cancel()
        return future

    with ThreadPoolExecutor(1) as executor:
        bad = [
            lambda worker: 1 / 0,
            lambda worker: worker.submit(divmod, 1, 0),
            cancelled,
            lambda worker: sys.exit(),
            lambda worker: da.ones(1),
        ]
        futures = schedule([*bad, lambda worker: worker.submit(abs, -1)], [executor], buffer=1)
        assert futures.pop().result(PATIENCE) == 1
    kinds = [type(future.exception()) for future in futures]
    assert kinds == [ZeroDivisionError, ZeroDivisionError, CancelledError, SystemExit, ValueError]


def test_a_done_callback_that_raises_system_exit_strands_no_item(logged_errors):
    worker = Manual()
    first, second = schedule(takes(2), [worker], buffer=1)
    first.add_done_callback(Future.result)
    worker.next()[1].set_exception(SystemExit())
    worker.next()[1].set_result(1)
    assert second.result(PATIENCE) == 1 and "SystemExit" in logged_errors.pop()


def test_an_item_cancelled_before_dispatch_never_runs():
    worker = Manual()
    futures = schedule(takes(3), [worker], buffer=1)
    _, first = worker.next()
    assert futures[1].cancel() and not futures[0].cancel()
    first.cancel()
    item, last = worker.next()
    last.set_result(None)
    assert item == 2
    assert not concurrent.futures.wait(futures, PATIENCE).not_done


def test_arguments():
    assert schedule([], ["w"]) == []
    assert results(schedule(iter([str.upper]), iter(["w"]))) == ["W"]
    for work in ([], takes(1)):
        with pytest.raises(ValueError, match="workers is empty"):
            schedule(work, [])
        with pytest.raises(ValueError, match=r"buffer .*at least 1"):
            schedule(work, ["w"], buffer=0)
    with pytest.raises(TypeError, match=r"work\[1\] must be callable"):
        schedule([pytest.fail, 3], ["w"])
    with pytest.raises(TypeError, match=r"workers .*a list"):
        schedule([], "tcp://127.0.0.1:1")
    with pytest.raises(TypeError, match=r"work .*a list"):
        schedule(print, ["w"])


def test_asyncio_futures_and_coroutines():
    async def main():
        tasks = [lambda w, n=n: asyncio.create_task(asyncio.sleep(0, n)) for n in range(20)]
        coroutines = [lambda w, n=n: asyncio.sleep(0, n) for n in range(20)]
        for work in (tasks, coroutines, [lambda w: 0, *coroutines[1:]]):
            assert await asyncio.gather(*schedule(work, ["a", "b"])) == list(range(20))
        return schedule([lambda w: asyncio.sleep(0), lambda w: late, str], ["w"], 1), await ask()

    async def ask():
        while not late._done_callbacks:
            await asyncio.sleep(0)

    late = Future()
    (_, *stranded), _ = asyncio.run(main())
    late.set_result(None)
    assert all(isinstance(future.exception(PATIENCE), GangError) for future in stranded)


def test_first_items_that_raise_do_not_take_the_others_off_the_loop():
    async def main():
        work = [lambda w: 1 / 0] * 3 + [lambda w: asyncio.create_task(asyncio.sleep(0, 1))] * 3
        return await asyncio.gather(*schedule(work, ["w"], 1), return_exceptions=True)

    assert [type(x) for x in asyncio.run(main())] == [ZeroDivisionError] * 3 + [int] * 3


@given(st.integers(1, 4), st.lists(st.tuples(st.sampled_from("artg"), st.integers(0, 4))))
def test_the_balancer_gives_to_the_emptiest_within_the_buffer(buffer, steps):
    balancer, loads = Balancer(buffer), Counter()
    for step, n in steps:
        if step == "a" and n not in loads:
            balancer.add(n)
            loads[n] = 0
        elif step == "r" and n in loads:
            balancer.remove(n)
            del loads[n]
        elif step == "g" and loads[n]:
            balancer.give_back(n)
            loads[n] -= 1
        elif step == "t":
            worker, least = balancer.take(n + 1), min(loads.values(), default=buffer)
            assert (worker is None) == (least + n + 1 > buffer)
            if worker is not None:
                assert loads[worker] == least
                loads[worker] += n + 1
        assert len(balancer) == len(loads)


@pytest.mark.parametrize(("backlog", "room"), [(0, 1), (9, 1), (10, 2), (1000, 4)])
def test_the_last_items_stay_out_of_a_slow_workers_buffer(backlog, room):
    balancer = Balancer(4)
    balancer.add("slow")
    balancer.add("fast")
    assert balancer.take() == "slow"
    for _ in range(10):
        balancer.give_back_paced(balancer.take(), 1, backlog)
    balancer.give_back_paced("slow", 1, backlog)
    assert Counter(iter(balancer.take, None)) == {"fast": 4, "slow": room}
