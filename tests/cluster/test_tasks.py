"""`task`, `spawn`, `gather` and handles, as a user calls them."""

import asyncio
import collections
import concurrent.futures
import functools
import pickle
import threading
import time
import traceback
import weakref

import dask
import pytest
from cases import slow
from clusters import other_client, start_cluster, until, with_async_client
from distributed import Client, Event, Future, get_client, get_worker
from trees import async_tree, tree

from dask_gang import GangError, GangPlugin, gather, is_ready, on_done, ready, spawn, task


@task
def chain(depth, leaf=int):
    return leaf() if depth == 0 else 1 + spawn(chain, depth - 1, leaf).result()


@task
async def async_chain(depth):
    return 0 if depth == 0 else 1 + await spawn(async_chain, depth - 1)


def add(a, b=0):
    return a + b


def fail():
    raise KeyError("no such leaf")


both_kinds = pytest.mark.parametrize("function", [tree, async_tree], ids=["def", "async"])


@pytest.fixture(scope="module")
def single():
    """One worker with one thread, where a wait that keeps its slot is a deadlock."""
    with start_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
        # The worker's own client changes Dask's configuration, for which no test is to be blamed.
        client.submit(lambda: get_client().id).result()
        yield client


@pytest.fixture(params=["cluster", "direct"])
def run(request, single):
    """Runs a function as a task, on a cluster and without."""
    if request.param == "direct":
        return lambda function: (
            asyncio.run(task(function)())
            if asyncio.iscoroutinefunction(function)
            else task(function)()
        )
    return lambda function: single.submit(task(function), pure=False).result()


@both_kinds
def test_every_way_to_submit(client, function):
    assert client.submit(function, 6).result() == 64
    assert client.gather(client.map(function, range(4))) == [1, 2, 4, 8]
    assert dask.delayed(function)(3).compute() == 8
    assert dask.delayed(function)(depth=dask.delayed(add)(1, 1)).compute() == 4
    assert client.submit(functools.partial(function, 5)).result() == 32
    future = spawn(function, depth=client.submit(add, 3))
    assert isinstance(future, Future)
    assert gather({"a": [future, 7]}) == {"a": [8, 7]}


@both_kinds
@pytest.mark.parametrize("processes", [False, slow(True)])
def test_many_at_once_as_the_first_use(function, processes, new_interpreters):
    before = {thread.name for thread in threading.enumerate()}
    with start_cluster(2, processes=processes) as cluster, Client(cluster) as client:
        assert client.gather(client.map(function, [3] * 60, pure=False)) == [8] * 60
        names = client.run(lambda: [thread.name for thread in threading.enumerate()])
        for threads in names.values():
            assert sum("Dask-Default" in name for name in set(threads) - before) <= 2
        until(lambda: not cluster.scheduler.tasks)


@with_async_client(2)
async def test_asynchronous_client(client):
    futures = [client.submit(tree, 5), client.submit(async_tree, 5), spawn(tree, 2)]
    assert await gather(futures) == [32, 32, 4]
    assert await gather([]) == []

    @task
    def blocking():
        return get_client().submit(add, 1, 2).result()

    assert await client.submit(blocking) == 3


@pytest.mark.slow
def test_functions_defined_in_a_notebook(process_client):
    source = """
        from dask_gang import gather, spawn, task
        import time

        class Odd(Exception):
            pass

        @task
        def count(n):
            time.sleep(0.01)
            return 1 if n == 0 else sum(gather([spawn(count, n - 1), spawn(count, n - 1)]))

        def odd():
            raise Odd

        @task
        async def catch(workers):
            handles = [spawn.options(workers=worker)(odd) for worker in workers]
            return [type(handle.exception()) is Odd for handle in handles]

        print(client.submit(count, 5).result(), client.submit(catch, [0, 1]).result())
    """
    with other_client(process_client, source) as process:
        assert process.stdout.readline() == "32 [True, True]\n"


@pytest.mark.parametrize("depth", [1_500, slow(10_000)])
def test_a_chain_deeper_than_the_recursion_limit(run, depth):
    assert run(lambda: chain(depth)) == depth
    assert run(lambda: spawn(async_chain, depth).result()) == depth


@pytest.mark.slow
def test_an_exception_climbs_a_deep_chain(run):
    with pytest.raises(KeyError, match="no such leaf") as info:
        run(lambda: chain(3000, fail))
    assert info.type is KeyError


def wrapping_chain(depth):
    try:
        return spawn(wrapping_chain, depth - 1).result() if depth else fail()
    except Exception as error:
        raise ValueError("no fit") from error


def test_an_exception_that_is_wrapped_at_every_level_keeps_its_first_cause(run):
    with pytest.raises(ValueError, match="no fit") as info:
        run(lambda: wrapping_chain(1500))
    assert "KeyError: 'no such leaf'" in "".join(traceback.format_exception(info.value))


def test_an_exception_that_nests_thousands_does_not_stop_the_worker(single):
    @task
    def nesting():
        raise functools.reduce(lambda inner, _: ValueError(inner), range(20_000), KeyError())

    with pytest.raises(GangError, match=r"ValueError .*nests"):
        single.submit(nesting).result(60)
    assert single.submit(tree, 1).result() == 2


def test_an_exception_keeps_its_traceback(run):
    def parent():
        error = spawn(fail).exception()
        return type(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)]

    kind, frames = run(parent)
    assert kind is KeyError
    assert frames[-1] == "fail"


def test_gather_keeps_the_shape(run):
    Pair = collections.namedtuple("Pair", "a b")

    def parent():
        one = spawn(add, 1)
        nest = gather({"x": (one, [one, "text"]), "y": Pair(spawn(add, 2), None)})
        return nest["x"], nest["y"].a, gather(one), gather(spawn(add, i) for i in range(3))

    assert run(parent) == ((1, [1, "text"]), 2, 1, [0, 1, 2])


def test_gather_takes_sets_and_views_as_lists(run):
    def parent():
        by_name, by_handle = {"a": spawn(add, 1)}, {spawn(add, 2): "b"}
        return gather(by_name.values()), gather(by_handle.keys()), gather({spawn(add, 3)})

    assert run(parent) == ([1], [2], [3])


def test_handles_as_arguments(run):
    def parent():
        last = spawn(add, 0)
        for _ in range(3000):
            last = spawn(add, 1, b=last)
        failed = spawn(fail)
        for _ in range(3000):
            failed = spawn(add, failed)
        return spawn(sum, [last, spawn(add, 5)]).result(), type(failed.exception())

    assert run(parent) == (3005, KeyError)


def test_keyword_arguments_all_go_to_the_function(run, single):
    assert run(lambda: spawn(dict, fn=1, key=2, self=3).result()) == {"fn": 1, "key": 2, "self": 3}
    with single.as_current():
        assert spawn(dict, key=1, workers=2).result() == {"key": 1, "workers": 2}


def test_timeout_and_cancel(run):
    def parent():
        child = spawn(asyncio.sleep, 1000)
        with pytest.raises(TimeoutError, match="waiting for <Handle of sleep"):
            child.result("10ms")
        assert not child.done()
        dependent = spawn(add, child)
        assert child.cancel()
        assert child.done()
        assert repr(child) == "<Handle of sleep: cancelled>"
        for wait in (child.result, child.exception, dependent.result, lambda: gather([child])):
            with pytest.raises(concurrent.futures.CancelledError):
                wait()
        finished = spawn(add, 1)
        return finished.exception(), finished.cancel(), finished.result()

    assert run(parent) == (None, False, 1)


def test_gather_raises_at_the_first_failure(run):
    def parent():
        return gather([spawn(asyncio.sleep, 1000), spawn(fail)])

    with pytest.raises(KeyError):
        run(parent)


def test_priority_orders_siblings(single):
    @task
    def parent():
        started = {p: spawn.options(priority=p)(time.perf_counter_ns) for p in (0, 5, -1, 2)}
        return sorted(started, key=gather(started).get)

    assert single.submit(parent).result() == [5, 2, 0, -1]


def test_polling_a_handle_lets_it_run(run):
    def parent():
        child = spawn(add, 1)
        while not child.done():
            pass
        return child.result()

    async def async_parent():
        flag = threading.Event()
        spawn(flag.set)
        while not flag.is_set():
            await asyncio.sleep(0)
        return 2

    assert run(parent) == 1
    assert run(async_parent) == 2


def test_when_done(run):
    def parent():
        calls = []
        child = spawn(asyncio.sleep, 1000)
        child._when_done(lambda: calls.append("kept"))
        child._when_done(lambda: calls.append("withdrawn"))()
        child.cancel()
        child.cancel()
        child._when_done(lambda: calls.append("late"))
        return calls

    assert run(parent) == ["kept", "late"]


def test_readiness_of_handles(single):
    @task
    def plain():
        child, seen = spawn(add, 1), []
        on_done(child, seen.append).result()
        return seen == [child], is_ready(child), asyncio.run(ready(spawn(add, 2))).result()

    @task
    async def awaiting():
        children = [spawn(add, 1), spawn(fail)]
        await ready(children)
        return [child.done() for child in children]

    assert single.submit(plain).result() == (True, True, 2)
    assert single.submit(awaiting).result() == [True, True]


def test_the_kinds_call_each_other(run):
    async def calls_plain():
        return tree(2), await async_tree(2), await spawn(tree, 2), spawn(tree, 2).result()

    def calls_async():
        return asyncio.run(async_tree(2)), spawn(async_tree, 2).result()

    assert run(calls_plain) == (4, 4, 4, 4)
    assert run(calls_async) == (4, 4)


def test_asyncio_works_in_full(single):
    @task
    async def body():
        async def echo(reader, writer):
            writer.write(await reader.readline())
            writer.close()

        async with await asyncio.start_server(echo, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"hello\n")
            line = await reader.readline()
            writer.close()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(spawn(asyncio.sleep, 1000), 0.01)
        left_over = asyncio.create_task(asyncio.sleep(1000))
        in_thread = await asyncio.to_thread(lambda: spawn(add, 4).result())
        own_loop = asyncio.get_running_loop() is not get_worker().loop.asyncio_loop
        return line, in_thread, own_loop, left_over.done()

    assert single.submit(body).result() == (b"hello\n", 4, True, False)


@pytest.mark.parametrize("registered", [False, True])
def test_undecorated_tasks(registered):
    def plain(depth):
        return 1 if depth == 0 else sum(gather([spawn(plain, depth - 1) for _ in range(2)]))

    def on_futures():
        return gather([get_client().submit(add, 1)])

    async def on_the_loop():
        with pytest.raises(TypeError, match="await spawn"):
            tree(1)
        return await gather([spawn(tree, 1)]), await async_tree(2)

    cases = {
        functools.partial(plain, 4): 16,
        on_futures: [1],
        on_the_loop: ([2], 4),
        lambda: tree(3): 8,
    }
    for function, expected in cases.items():
        with start_cluster(1) as cluster, Client(cluster) as client:
            if registered:
                client.register_plugin(GangPlugin())
            assert client.submit(function).result() == expected


def test_undecorated_waiters_that_pile_up_warn_once(caplog):
    def waiter(i):
        return gather(spawn(Event("go").wait))

    with start_cluster(1) as cluster, Client(cluster) as client:
        with pytest.warns(UserWarning, match="@dask_gang.task") as warned:
            futures = client.map(waiter, range(25))
            until(lambda: len(cluster.workers[0].state.long_running) == 25 and len(warned))
            Event("go").set()
            assert all(client.gather(futures))
        assert sum("@dask_gang.task" in str(warning.message) for warning in warned) == 1
        assert caplog.text.count("@dask_gang.task") == 1


def test_system_exit_does_not_stop_the_worker(single):
    @task
    def leave():
        raise SystemExit(3)

    with pytest.raises(GangError, match="SystemExit"):
        single.submit(leave).result()
    assert single.submit(tree, 1).result() == 2


def test_a_handle_cannot_be_pickled(run):
    with pytest.raises(TypeError, match="pass on its result"):
        run(lambda: pickle.dumps(spawn(add, 1)))


def test_a_task_refuses_if_dask_lacks_a_name_that_parking_needs(monkeypatch):
    monkeypatch.delattr("distributed.actor.sync")
    with start_cluster(1) as cluster, Client(cluster) as client:
        for function in (tree, async_tree, lambda depth: spawn(add, depth).result()):
            with pytest.raises(GangError, match=r"distributed 20.*no distributed\.actor\.sync"):
                client.submit(function, 1).result()
        assert client.submit(add, 1).result() == 1


@pytest.mark.parametrize("place", [0, 5000, -1])
def test_a_handle_anywhere_in_a_long_list_arrives_as_its_result(run, place):
    def parent():
        values = [1] * 10_000
        assert spawn(sum, values).result() == 10_000
        values[place] = spawn(add, 2)
        return gather([spawn(sum, values), spawn(lambda x: sum(x["a"]), {"a": values})])

    assert run(parent) == [10_001] * 2


def test_a_long_argument_is_not_searched_by_spawn_and_once_for_all_children(single):
    class Counting(list):
        items_read = 0

        def __iter__(self):
            for item in super().__iter__():
                self.items_read += 1
                yield item

    @task
    def parent():
        values = Counting(range(10_000))
        children = [spawn(len, values) for _ in range(50)]
        return values.items_read, sum(gather(children)), values.items_read

    assert single.submit(parent).result() == (50, 500_000, 10_050)


class Part:
    alive = weakref.WeakSet()  # noqa: RUF012

    def __init__(self):
        self.alive.add(self)


def test_each_loaded_part_is_freed_once_it_is_reduced(run):
    def parent():
        return max(gather([spawn(lambda part: len(Part.alive), spawn(Part)) for _ in range(50)]))

    assert run(parent) <= 3


def test_a_coroutine_that_awaits_a_child_still_serves_its_loop(run):
    async def parent():
        loop, served = asyncio.get_running_loop(), threading.Event()

        async def child():
            loop.call_soon_threadsafe(served.set)
            while not served.is_set():
                await asyncio.sleep(0.001)
            return True

        return await gather([spawn(child)])

    assert run(parent) == [True]
