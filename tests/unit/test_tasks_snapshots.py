"""A child sees its arguments and its closure as they were at its `spawn`."""

import collections
import dataclasses
import functools
import logging
import random
import threading
import types

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dask_gang import gather, spawn, task

BIG = np.zeros(100_000)
calls = collections.Counter()


def run(parent):
    return task(parent)()


@dataclasses.dataclass
class Record:
    depth: int = 0
    other: object = None


class Plain:
    def __init__(self, other=None):
        self.depth, self.other = 0, other

    def read(self):
        return self.depth


class Slotted:
    __slots__ = ("depth", "other")


class Packed:
    """Like a booster, it makes its state only for the pickle."""

    loads = 0

    def __init__(self, size):
        self.size, self.depth = size, 0

    def __getstate__(self):
        return bytes(self.size), [self.depth]

    def __setstate__(self, state):
        Packed.loads += 1
        self.size, self.depth = len(state[0]), state[1][0]


def by_key(make, key="depth"):
    return make, lambda x, n: x.__setitem__(key, n), lambda x: x[key]


def by_name(make):
    return make, lambda x, n: setattr(x, "depth", n), lambda x: x.depth


VALUES = {
    "dict": by_key(dict),
    "defaultdict": by_key(lambda: collections.defaultdict(lambda: 0)),
    "list": by_key(lambda: [0], 0),
    "longer list": by_key(lambda: [0.5] * 5000, -1),
    "bytearray": by_key(lambda: bytearray(3), 1),
    "array": by_key(lambda: np.zeros(1000), 7),
    "view of a large array": by_key(lambda: np.zeros(100_000)[:10], 7),
    "series": by_key(lambda: pd.Series({"depth": 0})),
    "set": (set, lambda x, n: x.add(n), max),
    "nested": (
        lambda: ({"a": [[]]},),
        lambda x, n: x[0]["a"][0].append(n),
        lambda x: x[0]["a"][0][-1],
    ),
    "record": by_name(Record),
    "namespace": by_name(types.SimpleNamespace),
    "object": by_name(Plain),
    "slots": by_name(Slotted),
    "own pickle": by_name(lambda: Packed(10)),
    "dict of a large array": by_key(lambda: {"x": BIG, "w": np.ones(3)}),
    "dict of a long list": by_key(lambda: {"x": [[i] for i in range(5000)]}),
    "dict of middling arrays": by_key(lambda: {i: np.ones(5000) for i in range(4)}),
    "wide dict of a large array": by_key(lambda: {**dict.fromkeys(range(500)), "x": BIG}),
    "dict of a lock": by_key(lambda: {"lock": threading.Lock()}),
    "record of an event": by_name(lambda: Record(other=threading.Event())),
    "object of a large array": by_name(lambda: Plain([BIG, np.ones(3)])),
    "object of a large model": by_name(lambda: Plain(Packed(10**6))),
    "object of a logger": by_name(lambda: Plain(logging.getLogger("x"))),
}
WAYS = {
    "argument": lambda read, value: spawn(read, value),
    "keyword": lambda read, value: spawn(lambda x: read(x), x=value),
    "closure": lambda read, value: spawn(lambda: read(value)),
    "default": lambda read, value: spawn(lambda x=value: read(x)),
    "partial": lambda read, value: spawn(functools.partial(read, value)),
    "task": lambda read, value: spawn(task(lambda: read(value))),
    "callback": lambda read, value: spawn(lambda f: f(), lambda: read(value)),
}


def after_the_loop(start):
    """The gate keeps the one thread of the children until the parent has made its changes."""
    gate = threading.Event()
    spawn(gate.wait)
    children = start()
    gate.set()
    return gather(children)


@pytest.mark.parametrize("kind", VALUES)
def test_each_child_has_the_value_of_its_spawn(kind):
    make, change, read = VALUES[kind]

    def sweep(way):
        value, children = make(), []
        for depth in range(4):
            change(value, depth)
            children.append(way(read, value))
        return children

    seen = run(lambda: {n: after_the_loop(functools.partial(sweep, w)) for n, w in WAYS.items()})
    assert seen == {name: [0, 1, 2, 3] for name in WAYS}


def test_loop_variables_bound_methods_and_lazy_frames():
    def start():
        plain, frame, children = Plain(), dd.from_pandas(pd.DataFrame({"a": [1]})), []
        for i in range(2):
            plain.depth = frame[f"c{i}"] = i
            children += [
                spawn(lambda: i),  # noqa: B023
                spawn(plain.read),
                spawn(lambda x: len(x.columns), frame),
            ]
        return children

    assert run(lambda: after_the_loop(start)) == [0, 0, 2, 1, 1, 3]


def test_a_handle_that_is_added_after_the_spawn_is_no_input():
    def start():
        children = [spawn(int, "1")]
        for _ in range(4):
            children.append(spawn(sum, children))
        return children

    assert run(lambda: after_the_loop(start)) == [1, 1, 2, 4, 8]


@pytest.mark.parametrize(
    "make",
    [
        lambda: BIG,
        lambda: list(range(10_000)),
        lambda: [[i] * 100 for i in range(100)],
        lambda: [str(i) * 1000 for i in range(100)],
        lambda: pd.DataFrame({"a": BIG}),
        lambda: Packed(10**6),
        threading.Event,
        lambda: Plain(threading.Lock()),
        lambda: (i for i in ()),
        object,
        lambda: random.random.__self__,
    ],
)
def test_what_is_large_or_live_is_not_copied(make):
    value, Packed.loads = make(), 0

    def parent():
        children = [spawn(lambda nest: id(nest["x"][0]), {"x": [value]}) for _ in range(3)]
        return gather([*children, spawn(id, value), spawn(lambda: id(value))])

    assert run(parent) == [id(value)] * 5
    assert not Packed.loads


def test_what_is_one_object_stays_one():
    def parent():
        node, count = Plain(), 0
        node.other = node

        def bump():
            nonlocal count
            count += 1

        def child(a, b):
            bump()
            return a is node and b[a] is a.other, count

        return spawn(child, node, {node: node}).result(), count

    assert run(parent) == ((True, 1), 0)


@pytest.mark.parametrize("size", [3000, 10_000])
def test_a_node_is_found_in_its_large_graph(size):
    graph = Plain()
    graph.other = [Plain(graph) for _ in range(size)]
    index = {Plain(): i for i in range(size)}

    def parent():
        nodes = [spawn(lambda g, n: g.other.index(n), graph, graph.other[i]) for i in range(3)]
        owners = [spawn(lambda g: g.other[0].other is g, graph)]
        return gather([nodes, owners, [spawn(index.get, node) for node in list(index)[:3]]])

    assert run(parent) == [[0, 1, 2], [True], [0, 1, 2]]


MEMOS = {
    "empty": dict,
    "seeded": lambda: {0: 0, 1: 1},
    "seeded with arrays": lambda: {0: np.array(0), 1: np.array(1)},
    "table": lambda: [None] * 41,
}


@pytest.mark.parametrize("holder", ["closure", "object", "partial"])
@pytest.mark.parametrize("kind", MEMOS)
def test_a_memo_of_handles_is_shared(kind, holder):
    calls.clear()

    def fib(memo, start, n):
        calls[n] += 1
        if n < 2:
            return n
        for k in (n - 1, n - 2):
            if (memo.get(k) if isinstance(memo, dict) else memo[k]) is None:
                memo[k] = start(k)
        return sum(gather([memo[n - 1], memo[n - 2]]))

    class Solver:
        def __init__(self):
            self.memo = MEMOS[kind]()

        def solve(self, n):
            return fib(self.memo, lambda k: spawn(self.solve, k), n)

    def bound(memo, n):
        return fib(memo, lambda k: spawn(functools.partial(bound, memo), k), n)

    def parent():
        memo = MEMOS[kind]()

        def closure(n):
            return fib(memo, lambda k: spawn(closure, k), n)

        ways = {
            "closure": closure,
            "object": Solver().solve,
            "partial": functools.partial(bound, memo),
        }
        return ways[holder](40)

    # As a child, the parent has the one thread, so no child starts before it is in the memo.
    assert run(lambda: spawn(parent).result()) == 102334155
    assert max(calls.values()) == 1


def test_a_dict_that_a_loop_changes_is_no_memo_for_having_a_handle():
    def start():
        state, children = {"params": {}}, []
        for depth in range(4):
            state["params"]["depth"] = depth
            children.append(spawn(lambda: state["params"]["depth"]))
            state["last"] = children[-1]
        return children

    assert run(lambda: after_the_loop(start)) == [0, 1, 2, 3]
