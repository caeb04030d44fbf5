"""Children that move in batches, their large arguments, and trees that lose a worker."""

import asyncio
import collections
import functools
import gc
import os
import signal
import threading
import time
import weakref
from itertools import islice

import numpy as np
import pytest
from clusters import start_cluster, until
from distributed import Client, Event, get_client, get_worker

from dask_gang import GangPlugin, as_completed, gather, reserve, spawn, status, task
from dask_gang._tasks.moving.exchange import Exchange
from dask_gang._tasks.moving.taker import Taker

# In-process workers import this module, so its globals are shared with the tasks.
flags = {}
kept = {}
alive = weakref.WeakSet()
counts = collections.Counter()


def flag(name):
    return flags.setdefault(name, threading.Event())


@pytest.fixture(autouse=True)
def _fresh_state():
    flags.clear()
    kept.clear()
    counts.clear()
    yield
    for event in list(flags.values()):
        event.set()


@pytest.fixture(scope="module")
def trio():
    with start_cluster(3) as cluster, Client(cluster) as client:
        client.register_plugin(GangPlugin())
        yield client


def where(*_):
    time.sleep(0.002)
    return get_worker().address


def spread(children):
    """Call ``children()`` until they have run on all three workers, and return their results."""
    results = []
    while len({result[0] for result in results}) < 3:
        results = gather(children())
    return results


def test_a_child_costs_no_dask_task(trio):
    before = trio.cluster.scheduler.n_tasks
    places = spawn(lambda: gather([spawn(where) for _ in range(600)])).result()
    assert len(set(places)) == 3
    assert trio.cluster.scheduler.n_tasks == before + 1


@pytest.mark.parametrize("protocol", ["tls://", "ws://"])
def test_children_move_over_any_comm(protocol):
    def parent():
        data = np.arange(100_000)
        return spread(lambda: [spawn(lambda x: (where(), x.sum()), data) for _ in range(100)])

    options = {"security": True} if protocol == "tls://" else {}
    with start_cluster(3, protocol=protocol, **options) as cluster, Client(cluster) as client:
        assert {total for _, total in client.submit(task(parent)).result()} == {4_999_950_000}


class Heavy:
    def __init__(self, size=1_000_000):
        self.data = bytes(size)
        alive.add(self)

    def __getstate__(self):
        counts["pickled"] += 1
        counts["pickled again"] += hasattr(self, "was_pickled")
        self.was_pickled = True
        return {"data": self.data}

    def __setstate__(self, state):
        counts["loaded"] += 1
        alive.add(self)
        vars(self).update(state)

    def method(self):
        return where(), len(self.data)


def measure(nest):
    return (nest["heavy"][0] if isinstance(nest, dict) else nest).method()


def descend(heavy, depth):
    if not depth:
        return [heavy.method()]
    return [x for part in gather([spawn(descend, heavy, depth - 1) for _ in "ab"]) for x in part]


SHAPES = {
    "flat": lambda heavy: gather([spawn(measure, heavy) for _ in range(512)]),
    "nested": lambda heavy: gather([spawn(measure, {"heavy": [heavy]}) for _ in range(512)]),
    "method": lambda heavy: gather([spawn(heavy.method) for _ in range(512)]),
    "partial": lambda heavy: gather([spawn(functools.partial(measure, heavy)) for _ in range(512)]),
    "tree": lambda heavy: descend(heavy, 9),
}


def run_shape(name):
    return SHAPES[name](Heavy())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_large_argument_reaches_each_worker_once_and_is_freed(trio, shape):
    results = trio.submit(task(run_shape), shape).result()
    assert [size for _, size in results] == [1_000_000] * 512
    assert len({place for place, _ in results}) == 3
    # The third worker may get children from the second, which then pickles its own copy.
    assert counts["pickled again"] == 0 and counts["pickled"] <= 2
    assert counts["loaded"] == 2
    until(lambda: gc.collect() is not None and not alive)


def test_an_array_in_a_closure_reaches_each_worker_once(trio):
    def parent():
        data = np.zeros(1_000_000)
        return gather([spawn(lambda: (where(), keep(data))) for _ in range(512)])

    results = trio.submit(task(parent)).result()
    assert len(set(results)) == 3


def keep(array):
    """An id that no later copy can get, as this one stays alive."""
    kept[id(array)] = array
    return id(array)


def test_what_a_parent_changes_between_rounds_reaches_the_next_children(trio):
    def parent():
        weights = np.zeros(100_000)
        straggler = spawn(lambda _: Event("never").wait(), weights)
        seen = []
        for step in range(4):
            weights[:] = step
            results = spread(
                lambda: [spawn(lambda w: (where(), w[-1]), weights) for _ in range(60)]
            )
            seen.append({value for _, value in results})
        return seen, straggler.done()

    assert trio.submit(task(parent)).result() == ([{0}, {1}, {2}, {3}], False)


class Node:
    pass


def test_an_argument_that_is_part_of_a_large_one_stays_so(trio):
    def parent():
        graph = {Node(): i for i in range(20_000)}
        nodes = list(graph)[:200]
        return spread(lambda: [spawn(lambda n, g: (where(), g[n]), x, graph) for x in nodes])

    assert [value for _, value in trio.submit(task(parent)).result()] == list(range(200))


def test_children_of_a_pending_future_move_and_each_worker_fetches_it_once(trio):
    def parent():
        future = get_client().submit(lambda: Event("make").wait() and Heavy(), pure=False)
        children = [spawn(measure, future) for _ in range(512)]
        Event("make").set()
        return gather(children)

    results = trio.submit(task(parent)).result()
    assert len({place for place, _ in results}) == 3
    assert counts["loaded"] <= 3


def load():
    time.sleep(0.005)
    return Heavy(10_000_000)


def test_loaded_parts_do_not_pile_up_when_they_move(trio):
    def parent():
        return gather([spawn(lambda part: len(alive), spawn(load)) for _ in range(80)])

    until(lambda: gc.collect() is not None and not alive)
    assert max(trio.submit(task(parent)).result()) <= 20


def test_a_handle_does_not_keep_the_function_of_a_finished_child(trio):
    def parent():
        children = [spawn(Heavy().method) for _ in range(20)]
        gather(children)
        until(lambda: gc.collect() is not None and not alive)
        return repr(children[0])

    assert trio.submit(task(parent)).result() == "<Handle of method: finished>"


def made_elsewhere():
    flag("made").set()
    return Heavy()


def size_and_place(heavy, extra=0):
    return len(heavy.data) + extra, where()


def behind_a_visitor(spawn_some):
    """Spawn while both other workers are blocked, and return once the first child has moved."""

    def block(name):
        flag(name).set()
        assert flag("spawned").wait(60)

    blockers = []
    for name in "ab":
        blockers.append(spawn(block, name))
        assert flag(name).wait(60)
    handles = spawn_some()
    flag("spawned").set()
    assert flag("made").wait(60)
    return handles


def test_a_result_that_only_one_child_needs_does_not_travel(trio):
    async def first_of(pair):
        return pair[0]

    def chain():
        return spawn(first_of, spawn(size_and_place, extra=1, heavy=spawn(made_elsewhere)))

    assert trio.submit(task(lambda: behind_a_visitor(chain).result())).result() == 1_000_001
    assert not counts["pickled"]


@pytest.mark.parametrize("other_use", ["kept", "sibling", "twice"])
def test_a_result_that_has_another_use_comes_back(trio, other_use):
    def both():
        part = spawn(made_elsewhere)
        if other_use == "twice":
            return spawn(lambda a, b: [(len(a.data), ""), b], part, part)
        return [spawn(size_and_place, part), part if other_use == "kept" else spawn(same, part)]

    def same(value):
        return value

    def parent():
        (size, _), heavy = gather(behind_a_visitor(both))
        return size, len(heavy.data)

    assert trio.submit(task(parent)).result() == (1_000_000, 1_000_000)


def stage(name, failing, *_):
    flag("made").set()
    counts[name] += 1
    if name == failing:
        raise KeyError(name)


@pytest.mark.parametrize("failing", ["first", "second"])
def test_a_failure_in_a_chain_reaches_its_last_handle(trio, failing):
    def chain():
        return spawn(stage, "second", failing, spawn(stage, "first", failing))

    error = trio.submit(task(lambda: behind_a_visitor(chain).exception())).result()
    assert repr(error) == repr(KeyError(failing))
    assert counts["second"] == (failing == "second")


def test_cancelling_the_end_of_a_chain_stops_it(trio):
    def first():
        flag("made").set()
        try:
            Event("never set").wait()
        finally:
            flag("stopped").set()

    def parent():
        assert behind_a_visitor(lambda: spawn(count_runs_of, spawn(first))).cancel()
        return flag("stopped").wait(60)

    assert trio.submit(task(parent)).result()
    assert not counts["runs"]


def count_runs_of(_):
    counts["runs"] += 1


def test_children_still_move_if_their_followers_cannot(trio):
    def parent():
        lock = threading.Lock()
        return spread(lambda: [spawn(lambda x: (x, lock)[:1], spawn(where)) for _ in range(60)])

    assert len(set(trio.submit(task(parent)).result())) == 3


class Searched(list):
    def __iter__(self):
        yield from super().__iter__()
        counts["searched"] += 1


def test_a_long_argument_beside_a_handle_is_not_searched_for_each_child(trio):
    def parent():
        values, handle = Searched([i] for i in range(20_000)), spawn(int)
        return gather([spawn(where, values, handle) for _ in range(300)])

    assert len(trio.submit(task(parent)).result()) == 300
    assert counts["searched"] < 20


class Unpicklable:
    def __reduce__(self):
        counts["pickled"] += 1
        raise TypeError("no")


def test_a_shared_argument_that_cannot_be_pickled_is_tried_once(trio):
    def parent():
        values = [*range(20_000), Unpicklable()]
        return gather([spawn(where, values) for _ in range(100)])

    assert len(set(trio.submit(task(parent)).result())) == 1
    assert counts["pickled"] <= 1


def test_a_long_collection_in_a_closure_reaches_each_worker_once(trio):
    def parent():
        table = dict.fromkeys(range(20_000), Heavy(10))
        return gather([spawn(lambda: where(table)) for _ in range(512)])

    assert len(set(trio.submit(task(parent)).result())) == 3
    assert counts["pickled"] <= 2  # The third worker may get it from the second.
    assert counts["loaded"] == 2


def hold_up_the_taker(home, marker):
    if get_worker().address != home:
        flag("visitor started").set()
        assert flag("go on").wait(60)
        return None
    return id(marker)


def test_a_giver_takes_back_its_own_children_and_not_copies():
    @task
    def parent():
        home, marker = get_worker().address, object()
        children = [spawn(hold_up_the_taker, home, marker) for _ in range(20)]
        assert flag("visitor started").wait(60)
        ids = {child.result() for child in islice(as_completed(children), 19)}
        flag("go on").set()
        return ids == {id(marker)}

    with start_cluster(2) as cluster, Client(cluster) as client:
        assert client.submit(parent).result()


class SlowToLoad:
    def __reduce__(self):
        return load_slowly, ()


def load_slowly():
    if threading.current_thread().name.startswith("dask-gang-mover"):
        flag("loading").set()
        assert flag("load").wait(60)
    return SlowToLoad()


def test_a_worker_that_is_fenced_while_a_batch_arrives_gives_it_back(monkeypatch):
    def stop(self, links):
        original(self, links)
        flag("told to stop").set()

    @task
    def parent():
        child = spawn(where, SlowToLoad())
        assert flag("load").wait(60)
        return child.result()

    original = Taker.stop
    monkeypatch.setattr(Taker, "stop", stop)
    with start_cluster(2) as cluster, Client(cluster) as client:
        home, fenced = sorted(client.nthreads())
        future = client.submit(parent, workers=[home])
        assert flag("loading").wait(60)
        flag("told to stop").clear()
        with reserve(workers=[fenced], exclusive=True):
            assert flag("told to stop").wait(60)
            flag("load").set()
            assert future.result() == home


def test_a_worker_that_is_fenced_while_it_dials_a_giver_takes_nothing(monkeypatch):
    async def dial(self, address):
        flag("dialling").set()
        while not self._stops:
            await asyncio.sleep(0.01)
        link = await original(self, address)
        flag("dialled").set()
        return link

    @task
    def parent():
        children = [spawn(where) for _ in range(100)]
        assert flag("dialled").wait(60)
        return set(gather(children))

    original = Exchange._dial
    monkeypatch.setattr(Exchange, "_dial", dial)
    with start_cluster(2) as cluster, Client(cluster) as client:
        home, fenced = sorted(client.nthreads())
        future = client.submit(parent, workers=[home])
        assert flag("dialling").wait(60)
        with reserve(workers=[fenced], exclusive=True):
            assert future.result() == {home}


def blocked_on(address):
    if get_worker().address != address:
        return where()
    flag("visitor started").set()
    assert flag("go on").wait(60)
    return address


def test_a_worker_that_is_fenced_gives_its_waiting_visitors_back(trio):
    home, fenced, _ = sorted(trio.nthreads())

    @task
    def parent():
        children = [spawn(blocked_on, fenced) for _ in range(200)]
        assert flag("fenced").wait(60)
        return gather(children)

    future = trio.submit(parent, workers=[home])
    assert flag("visitor started").wait(60)
    with reserve(workers=[fenced], exclusive=True):
        flag("fenced").set()
        until(lambda: [tree.finished for tree in status().trees] == [199])
        flag("go on").set()
        assert future.result().count(fenced) == 1


def count_runs():
    counts["runs"] += 1
    flag("started").set()
    time.sleep(0.5)
    return counts["runs"]


def test_a_worker_whose_children_have_all_moved_keeps_its_links(trio, monkeypatch):
    monkeypatch.setattr("dask_gang._tasks.moving.exchange._UNUSED", 0.05)

    def undecorated():
        handle = spawn(count_runs)
        assert flag("started").wait(60)
        return handle.result()

    assert trio.submit(undecorated).result() == 1


def test_status_counts_the_children_of_each_tree(trio):
    def middle():
        gather([spawn(where) for _ in range(20)])
        Event("end").wait()

    @task
    def parent():
        gather([spawn(middle) for _ in range(5)] + [spawn(lambda: flag("end").wait(60))])

    def seen():
        return [(t.name, t.finished, t.running, t.waiting) for t in status().trees]

    future = trio.submit(parent, key="my-tree")
    until(lambda: seen() == [("task 'my-tree'", 100, 1, 5)])
    assert "my-tree" in repr(status())
    flag("end").set()
    Event("end").set()
    future.result()
    until(lambda: not seen())


def leaf(path, i):
    time.sleep(0.01)
    with open(path, "a") as file:
        file.write(f"{os.getpid()} {i}\n")
    return i


def halves(path, values, data):
    if len(values) == 1:
        return [leaf(path, values[0])]
    parts = values[: len(values) // 2], values[len(values) // 2 :]
    left, right = gather([spawn(halves, path, part, data) for part in parts])
    return left + right


@task
def root(path, shape):
    values, data = list(range(256)), np.ones(100_000)
    if shape == "tree":
        return values, halves(path, values, data)
    return values, gather([spawn(leaf, path, i) for i in values])


def start_root(client, tmp_path, shape):
    """Return the future, and the address and pid of its worker, once half the leaves have run."""
    (path := tmp_path / "leaves").touch()
    future = client.submit(root, str(path), shape)
    until(lambda: len(leaves(tmp_path)) >= 128 and status().trees)
    (tree,) = status().trees
    return future, tree.worker, client.cluster.scheduler.workers[tree.worker].pid


def leaves(tmp_path):
    return [
        tuple(map(int, line.split())) for line in (tmp_path / "leaves").read_text().splitlines()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["tree", "flat"])
def test_killing_the_roots_worker_runs_the_tree_again(process_client, tmp_path, shape):
    future, _, pid = start_root(process_client, tmp_path, shape)
    os.kill(pid, signal.SIGKILL)
    asked, got = future.result()
    assert got == asked
    until(lambda: not status().trees)


@pytest.mark.slow
def test_retiring_the_roots_worker_waits_for_the_tree(process_client, tmp_path):
    future, address, _ = start_root(process_client, tmp_path, "tree")
    assert list(process_client.retire_workers([address])) == [address]
    assert future.result()[1] == list(range(256))
    assert len(leaves(tmp_path)) == 256
