"""Children that become Dask tasks: when they do, what travels, and what failures do."""

import asyncio
import collections
import os
import signal
import threading
import time
import traceback
import weakref

import dask
import numpy as np
import pytest
from cases import slow
from clusters import addresses, start_cluster, until
from distributed import Client, Event, get_client, get_worker, profile, span, wait

from dask_gang import GangError, GangPlugin, gather, spawn, task
from dask_gang._tasks.moving import exchange
from dask_gang._values import pieces, transport

# In-process workers import this module, so its globals are shared with the tasks.
flags = {}
log = []


def flag(name):
    return flags.setdefault(name, threading.Event())


@pytest.fixture(autouse=True)
def _fresh_state():
    flags.clear()
    log.clear()


@pytest.fixture
def pair():
    with start_cluster(2) as cluster, Client(cluster) as client:
        client.register_plugin(GangPlugin())
        yield client
        for event in list(flags.values()):
            event.set()


def block(name):
    flag(f"{name} started").set()
    assert flag(name).wait(60)


def where():
    return get_worker().address


def announced(function, *args):
    log.append(where())
    flag("child ran").set()
    return function(*args)


@task
def with_moved_child(function, *args):
    """Keeps its thread until the child has started, which it can only do elsewhere."""
    child = spawn(announced, function, *args)
    assert flag("child ran").wait(60)
    assert log[0] != where()
    return child.result()


def everything_is_freed(client):
    scheduler = client.cluster.scheduler
    until(lambda: not scheduler.tasks)
    until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()))
    until(lambda: not scheduler.plugins["dask-gang"].report()["parked"])
    return True


alive = weakref.WeakSet()


class Big:
    pickled = 0

    def __init__(self):
        alive.add(self)
        self.data = bytes(2**16)

    def __reduce__(self):
        Big.pickled += 1
        return Big, ()


def descend(depth, argument=None):
    if depth == 0:
        with profile.lock:  # Dask's profiler keeps the frames that it samples for a moment.
            return len(alive)
    return max(gather([spawn(descend, depth - 1, Big()) for _ in range(2)]))


def test_children_run_in_place_depth_first_while_the_cluster_is_busy(pair):
    busy, free = addresses(pair)
    blocker = pair.submit(block, "busy", workers=[busy])
    assert flag("busy started").wait(60)
    Big.pickled = 0
    before = pair.cluster.scheduler.n_tasks
    assert pair.submit(task(descend), 11, workers=[free]).result() <= 2 * 11
    assert Big.pickled == 0
    assert pair.cluster.scheduler.n_tasks == before + 1
    assert not blocker.done()


def test_a_child_moves_while_its_parent_computes(pair):
    assert pair.submit(with_moved_child, where).result() == log[0]
    assert everything_is_freed(pair)


def test_a_child_moves_when_an_ordinary_task_ends(pair):
    blocker = pair.submit(block, "busy", workers=[0])
    assert flag("busy started").wait(60)
    future = pair.submit(with_moved_child, where, workers=[1])
    assert not flag("child ran").wait(0.3)
    flag("busy").set()
    assert future.result() == pair.cluster.workers[0].address
    blocker.result()


def test_a_child_moves_to_a_worker_that_an_adaptive_cluster_adds():
    with start_cluster(1) as cluster, Client(cluster) as client:
        future = client.submit(with_moved_child, where)
        until(lambda: cluster.scheduler.adaptive_target() == 2)
        cluster.scale(2)
        assert future.result() == cluster.workers[1].address


def sleepers(leaves, share):
    if leaves == 1:
        time.sleep(0.02)
        return collections.Counter([where()])
    first = min(max(round(leaves * share), 1), leaves - 1)
    left, right = gather([spawn(sleepers, first, share), spawn(sleepers, leaves - first, share)])
    return left + right


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_trees_of_any_shape_reach_every_worker(client, share):
    counts = spawn(sleepers, 200, share).result()
    assert sum(counts.values()) == 200
    assert sorted(counts) == addresses(client)


def test_what_a_moved_child_gets(pair):
    def child(values, collection, blob):
        annotations = dask.get_annotations()
        return values, collection.compute(), len(blob), annotations["tag"], annotations["span"]

    @task
    def parent():
        earlier = spawn(int, "1")
        earlier.result()
        values = {"handle": earlier, "futures": [get_client().submit(int, "2")]}
        arguments = child, values, dask.delayed(int)("3").persist(), bytes(20_000_000)
        wait([values["futures"], arguments[2]])
        with dask.annotate(tag="x"), span("s"):
            return with_moved_child(*arguments), child({}, *arguments[2:])

    moved, here = pair.submit(parent).result()
    assert moved[0] == {"handle": 1, "futures": [2]}
    assert moved[1:] == here[1:]
    assert everything_is_freed(pair)


def fail():
    raise KeyError("lost") from OSError("cause")


def test_a_moved_childs_exception_keeps_its_type_and_traceback(pair):
    @task
    def parent():
        with pytest.raises(KeyError, match="lost") as info:
            with_moved_child(fail)
        return "".join(traceback.format_exception(info.value))

    text = pair.submit(parent).result()
    assert ", in fail\n" in text
    assert "OSError: cause" in text


class Stubborn(Exception):
    def __init__(self, a, b):
        super().__init__(a)


class Fragile:
    def __reduce__(self):
        flag("tried").set()
        return fail, ()


class Unpicklable:
    def __reduce__(self):
        flag("tried").set()
        raise RuntimeError("no")


def raise_stubborn():
    raise Stubborn(1, 2)


def submit_one():
    return get_client().submit(int, "1")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (Unpicklable, "Unpicklable"),
        (Fragile, "Fragile"),
        (raise_stubborn, "Stubborn"),
        (submit_one, "Future"),
    ],
)
def test_a_child_whose_outcome_cannot_travel_runs_in_place(pair, function, expected):
    @task
    def parent():
        try:
            return type(with_moved_child(function)).__name__, where()
        except Stubborn:
            return "Stubborn", where()

    name, home = pair.submit(parent).result()
    assert name == expected
    assert log[1:] == [home]


@pytest.mark.parametrize("kind", [Unpicklable, Fragile])
def test_a_child_whose_arguments_cannot_travel_runs_in_place(pair, kind):
    @task
    def parent():
        child = spawn(lambda argument: where(), kind())
        assert flag("tried").wait(60)
        return child.result() == where()

    assert pair.submit(parent).result()


def test_a_child_with_a_place_goes_there_or_says_why_not(pair):
    @task
    def parent(workers):
        with pytest.raises(TypeError, match="cannot be pickled"):
            spawn.options(workers=workers)(id, threading.Lock()).result()
        with pytest.raises(GangError, match=r"result .*pickled"):
            spawn.options(workers=workers)(Unpicklable).result()
        with dask.annotate(workers=workers[1]):
            annotated = spawn(where)
        return gather([spawn.options(workers=workers[0], priority=1)(where), annotated])

    assert pair.submit(parent, addresses(pair)).result() == addresses(pair)


async def forever():
    log.append("started")
    try:
        await asyncio.sleep(1000)
    finally:
        log.append("stopped")


def plain_forever():
    log.append("started")
    try:
        Event("never").wait()
    finally:
        # Cleaning up may wait.
        log.append(get_client().submit(str, "stopped", pure=False).result())


def grove(depth):
    if depth == 0:
        return gather([spawn(forever), spawn(plain_forever)])
    return gather([spawn.options(workers=depth % 2)(grove, depth - 1), spawn(grove, depth - 1)])


@pytest.mark.parametrize("decorate", [task, lambda function: function], ids=["task", "plain"])
def test_cancelling_the_root_cancels_all_descendants(pair, decorate):
    root = pair.submit(decorate(grove), 3)
    until(lambda: log.count("started") == 16)
    root.cancel()
    until(lambda: log.count("stopped") == 16)
    assert everything_is_freed(pair)


def test_an_undecorated_task_that_was_cancelled_before_its_first_spawn_stops(pair):
    def late():
        block("root")
        return spawn(forever).result()

    root = pair.submit(late, key="x", workers=[0])
    assert flag("root started").wait(60)
    root.cancel()
    until(lambda: pair.cluster.workers[0].state.tasks["x"].state == "cancelled")
    flag("root").set()
    assert everything_is_freed(pair)


@pytest.mark.parametrize("ending", [fail, int])
def test_children_end_with_their_parent(pair, ending):
    @task
    def parent():
        spawn(grove, 2)
        Event("end").wait()
        return ending()

    root = pair.submit(parent)
    until(lambda: log.count("started") == 8)
    Event("end").set()
    assert isinstance(root.exception(), KeyError) == (ending is fail)
    until(lambda: log.count("stopped") == 8)
    del root
    assert everything_is_freed(pair)


async def side():
    log.append("side")
    Event("never").wait()


def test_a_cancellation_that_a_side_coroutine_sees_first_stops_the_whole_task(pair):
    @task
    async def body():
        await asyncio.wait([asyncio.create_task(forever()), asyncio.create_task(side())])

    root = pair.submit(body)
    until(lambda: "side" in log)
    root.cancel()
    until(lambda: "stopped" in log)
    assert everything_is_freed(pair)


@task
def slow_to_stop():
    log.append("run")
    try:
        return Event("go").wait()
    except asyncio.CancelledError:
        block("cleanup")
        raise


def test_a_task_submitted_again_while_it_is_being_cancelled_runs_afresh(pair):
    first = pair.submit(slow_to_stop, key="x", workers=[0])
    until(lambda: log)
    first.cancel()
    del first
    assert flag("cleanup started").wait(60)
    # The scheduler's late confirmation would cancel the second future too.
    pair.submit(int, workers=[1]).result()
    second = pair.submit(slow_to_stop, key="x", workers=[0])
    until(lambda: pair.cluster.workers[0].state.tasks["x"].state != "cancelled")
    flag("cleanup").set()
    Event("go").set()
    assert second.result() is True
    assert log == ["run", "run"]


@pytest.mark.parametrize("victim", ["child", slow("root")])
def test_a_killed_workers_part_is_recomputed(process_client, victim, tmp_path):
    def leaf(i, root_pid):
        time.sleep(0.02)
        if os.getpid() != root_pid and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(root_pid if victim == "root" else os.getpid(), signal.SIGKILL)
        return i

    def total(low, high, root_pid):
        if high - low == 1:
            return leaf(low, root_pid)
        middle = (low + high) // 2
        return sum(
            gather([spawn(total, low, middle, root_pid), spawn(total, middle, high, root_pid)])
        )

    @task
    def root():
        child = spawn(total, 0, 64, os.getpid())
        until_killed = time.monotonic() + 60
        while not (tmp_path / "killed").exists() and time.monotonic() < until_killed:
            time.sleep(0.01)
        return child.result()

    assert process_client.submit(root).result() == sum(range(64))
    assert (tmp_path / "killed").exists()
    until(lambda: not process_client.cluster.scheduler.tasks)


@task
def wait_and_tell():
    log.append(where())
    Event("go").wait()
    return where()


def test_a_closing_workers_parked_task_runs_elsewhere(pair):
    future = pair.submit(wait_and_tell)
    first = until(lambda: log)[0]
    pair.retire_workers([first], close_workers=True)
    until(lambda: len(log) == 2)
    Event("go").set()
    assert future.result() == log[1] != first


@pytest.mark.parametrize("shares_memory", [True, False])
def test_a_moved_child_s_large_argument_and_result_travel_and_are_not_kept(pair, shares_memory):
    @task
    def parent():
        given = np.arange(2**20)
        result = with_moved_child(lambda x: [np.add(x, 1, out=x), x[::2]], given)
        result[0] -= 1
        return np.array_equal(result[0], np.arange(2**20)), result[1][1], given[0]

    before = set(pieces.by_id)
    with dask.config.set({"gang.shared-memory": shares_memory}):
        assert pair.submit(parent).result() == (True, 3, 0)
    assert len(log) == 1
    until(lambda: set(pieces.by_id) <= before)


@pytest.mark.parametrize(("trouble", "runs"), [("slow", 1), ("broken", 2)])
def test_a_moved_child_runs_again_only_if_its_large_result_is_lost(
    pair, monkeypatch, trouble, runs
):
    async def take(*args, take=transport.take):
        if trouble == "broken":
            raise OSError("the connection broke")
        await asyncio.sleep(1)
        return await take(*args)

    monkeypatch.setattr(transport, "take", take)
    monkeypatch.setattr(exchange, "_UNUSED", 0.3)
    assert pair.submit(with_moved_child, np.ones, 2**20).result().sum() == 2**20
    assert len(log) == runs
