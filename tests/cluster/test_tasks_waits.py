"""Retries, exceptions as values, waits that end early, shared handles and thread-local settings."""

import asyncio
import concurrent.futures
import itertools
import threading
import time

import dask
import distributed
import pytest
from clusters import single_slot, start_cluster
from distributed import Client, get_client, secede, worker_client

import dask_gang
from dask_gang import DeadlockError, MultiLock, gather, spawn, task

# In-process workers import this module, so its globals are shared with the tasks.
flags = {}
local = threading.local()


def flag(name):
    return flags.setdefault(name, threading.Event())


@pytest.fixture(autouse=True)
def _fresh_state():
    flags.clear()
    yield
    flag("slow").set()


@pytest.fixture(scope="module")
def single():
    with single_slot() as client:
        yield client


@pytest.fixture(params=["cluster", "direct"])
def run(request, single):
    if request.param == "direct":
        return lambda function: task(function)()
    return lambda function: single.submit(task(function), pure=False).result(30)


def slow():
    flag("started").set()
    assert flag("slow").wait(60)


def fail():
    raise KeyError("no")


def flaky(failures):
    calls = itertools.count(1)
    return lambda: n if (n := next(calls)) > failures else fail()


def test_retries(run):
    def parent():
        with dask.annotate(retries=2):
            enough, too_few = spawn(flaky(2)), spawn(flaky(3))
            overridden = spawn.options(retries=0)(flaky(1))
            inherited = spawn(lambda: type(spawn(flaky(1)).exception()))
        option = spawn.options(retries=1)(flaky(1))
        errors = [type(child.exception()) for child in (too_few, overridden)]
        return enough.result(), option.result(), errors, inherited.result()

    assert run(parent) == (3, 2, [KeyError, KeyError], KeyError)


def test_a_failed_attempt_leaves_no_lock_and_no_child(single):
    @task
    def parent():
        second, children = flaky(1), []

        async def attempt():
            assert await MultiLock("attempt").acquire(timeout=30)
            cancelled = [child.cancelled() for child in children]
            children.append(spawn(asyncio.sleep, 1000))
            return second(), cancelled

        return spawn.options(retries=1)(attempt).result()

    assert single.submit(parent).result() == (2, [True])


def test_a_child_that_is_a_dask_task_is_retried(single):
    @task
    def parent():
        return spawn.options(workers=0, retries=2)(flaky(2)).result()

    assert single.submit(parent).result() == 3


def test_return_exceptions(run, single):
    def parent():
        cancelled, dropped = (
            spawn(asyncio.sleep, 1000),
            get_client().submit(int, resources={"x": 1}),
        )
        cancelled.cancel()
        dropped.cancel()
        nest = [spawn(fail), spawn(int, "1"), get_client().submit(int, "x"), cancelled, dropped]
        return gather([*nest, get_client().submit(int, "2")], return_exceptions=True)

    kinds = [KeyError, int, ValueError, *[concurrent.futures.CancelledError] * 2, int]
    assert all(run(lambda: list(map(isinstance, parent(), kinds))))
    on_client = gather({"a": spawn(fail), "b": spawn(int)}, return_exceptions=True)
    assert (type(on_client["a"]), on_client["b"]) == (KeyError, 0)
    with pytest.raises(TypeError, match=r"gather\(\[a, b\]\)"):
        gather(spawn(int), spawn(int))


def test_distributed_wait_takes_handles(run):
    def parent():
        items = [spawn(int), spawn(fail), get_client().submit(int, "1")]
        assert distributed.wait(items) == (set(items), set())
        never, soon = spawn(asyncio.sleep, 1000), spawn(int)
        assert distributed.wait([never, soon], return_when="FIRST_COMPLETED") == ({soon}, {never})
        with pytest.raises(distributed.TimeoutError):
            distributed.wait(never, timeout="10ms")
        return True

    assert run(parent)


def result_times_out():
    with pytest.raises(TimeoutError):
        spawn(slow).result(0.05)


def wait_times_out():
    assert not dask_gang.wait([spawn(slow), spawn(slow)], timeout=0.05).done


async def wait_for_times_out():
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(spawn(slow), 0.05)


def polling_ends():
    child = spawn(slow)
    while not flag("started").is_set():
        assert not child.done()


async def after_slow_has_started(function):
    while not flag("started").is_set():
        await asyncio.sleep(0.001)
    return function()


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    "function", [result_times_out, wait_times_out, wait_for_times_out, polling_ends]
)
def test_a_timeout_ends_on_time_beside_a_slow_child(single, function, depth):
    def above(depth):
        return spawn(above, depth - 1).result() if depth else spawn(function).result()

    single.submit(task(above), depth, pure=False).result(30)


@pytest.mark.parametrize("how", ["wait", "result", "gather"])
def test_a_parent_goes_on_while_its_slow_child_has_the_slot(how):
    @task
    def parent(other):
        quick = spawn.options(workers=other)(after_slow_has_started, fail)
        children = [spawn(slow), quick]
        if how == "wait":
            assert dask_gang.wait(children, count=1).done == [quick]
        return gather(children if how == "gather" else quick)

    with start_cluster(2) as cluster, Client(cluster) as client:
        assert isinstance(client.submit(parent, 1, workers=[0]).exception(30), KeyError)
        flag("slow").set()


@pytest.mark.parametrize("in_block", [False, True])
def test_code_that_secedes_and_polls_gives_up_its_slot(single, in_block):
    def poll():
        future = get_client().submit(int, "1", pure=False)
        while not future.done():
            time.sleep(0.01)
        return future.result()

    @task
    def body():
        if in_block:
            with worker_client():
                return poll()
        secede()
        return poll()

    assert single.submit(task(lambda: body() + spawn(body).result())).result(30) == 2


def test_a_memo_in_a_closure_works(run):
    def parent():
        memo = {}

        def fib(n):
            if n < 2:
                return n
            for k in (n - 1, n - 2):
                if k not in memo:
                    memo[k] = spawn(fib, k)
            return memo[n - 1].result() + memo[n - 2].result()

        return fib(80)

    assert run(parent) == 23416728348467685


@pytest.mark.parametrize("kind", ["def", "async"])
def test_a_memo_among_the_arguments_is_copied_for_each_child(run, kind):
    def children(function, n, memo):
        for k in (n - 1, n - 2):
            if k not in memo:
                memo[k] = spawn(function, k, memo)
        return [memo[n - 1], memo[n - 2]]

    def fib(n, memo):
        return n if n < 2 else sum(gather(children(fib, n, memo)))

    async def async_fib(n, memo):
        return n if n < 2 else sum(await gather(children(async_fib, n, memo)))

    assert run(lambda: spawn(fib if kind == "def" else async_fib, 10, {}).result()) == 55


def test_siblings_that_wait_for_each_other_get_an_error(run):
    def parent():
        handles = []

        async def sibling(other):
            while len(handles) < 2:
                await asyncio.sleep(0.001)
            return await handles[other]

        handles += [spawn(sibling, 1), spawn(sibling, 0)]
        return gather(handles)

    with pytest.raises(DeadlockError, match="sibling -> sibling -> sibling"):
        run(parent)


WAITS = {
    "all": dask_gang.wait,
    "first": lambda handles: dask_gang.wait(handles, count=1),
    "each": lambda handles: list(dask_gang.as_completed(handles)),
    "dask": distributed.wait,
}


@pytest.mark.parametrize("how", WAITS)
def test_every_wait_sees_a_circle(run, how):
    def siblings():
        handles = []

        def sibling(other):
            while len(handles) < 2:
                dask_gang.wait([concurrent.futures.Future()], timeout=0.001)
            WAITS[how]([handles[other]])

        handles += [spawn(sibling, 1), spawn(sibling, 0)]
        return gather(handles)

    def ancestor():
        handles = []

        def child():
            while not handles:
                dask_gang.wait([concurrent.futures.Future()], timeout=0.001)
            stuck = [spawn(len, handles), spawn(len, handles)]
            free = spawn(int)
            assert dask_gang.wait([*stuck, free], count=1).done == [free]
            WAITS[how](stuck)

        handles.append(spawn(child))
        return handles[0].result()

    with pytest.raises(DeadlockError, match="sibling -> sibling -> sibling"):
        run(siblings)
    with pytest.raises(DeadlockError, match=r"child -> len -> child.*closure"):
        run(ancestor)


def get_local():
    return getattr(local, "value", "default")


def set_local(value):
    local.value = value


def test_a_registered_thread_local_belongs_to_its_task(run):
    dask_gang.register_thread_local("test", get_local, set_local)

    def child(i):
        found = get_local()
        set_local(i)
        spawn(set_local, "left behind").result()
        return found, get_local()

    values = run(lambda: gather([spawn(child, i) for i in range(20)]))
    assert values == [("default", i) for i in range(20)]
