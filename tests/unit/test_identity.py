"""What makes a run a different one."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from textwrap import dedent
from types import ModuleType

import pytest
from clusters import TESTS

from dask_gang._jobs.identity import describe, differences

SCRIPT = """
import argparse, dataclasses, datetime, functools, json, threading, time
import numpy as np
from dask_gang._jobs.identity import describe

RATE, size = 0.1, 4
TOKEN = "hunter2"
STARTED = time.time(), datetime.datetime.now()
options = argparse.Namespace(layers=[8, 4], tags={"a", "b", "c"}, lock=threading.Lock())

@dataclasses.dataclass
class Model:
    width: int = 3
    def forward(self):
        return self.width * 2

def loss(x):
    return x ** 2

def train(rank, epochs, weights=None, decay=float("nan")):
    # A comment.
    return [loss(RATE) for _ in range(rank.size)], options, TOKEN, STARTED, Model()

arguments = (10, np.random.random(3)), {}
print(json.dumps([describe(train, *arguments), describe(lambda rank: RATE, (), {}), dict(size=2)]))
"""


def facts(tmp_path, script, seed):
    (tmp_path / "train.py").write_text(script)
    env = {**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONPATH": str(TESTS.parent)}
    output = subprocess.check_output([sys.executable, tmp_path / "train.py"], env=env, text=True)
    assert "hunter2" not in output
    return json.loads(output)[:2]


def test_what_is_no_difference_and_what_is(tmp_path):
    def changed(*changes):
        script = SCRIPT
        for old, new in changes:
            assert old in script
            script = script.replace(old, new)
        return list(map(differences, first, facts(tmp_path, script, 2)))

    first = facts(tmp_path, SCRIPT, 1)
    assert changed(
        ("# A comment.", "# Another,\n\n"),
        ("0.1, 4", "np.float64(0.1), 8"),
        ("size=2", "size=3"),
        ("(10, np.random.random(3)), {}", "(), {'epochs': 10.0, 'weights': object()}"),
        ("[8, 4]", "(8, 4)"),
    ) == [[], []]
    function, anonymous = changed(
        ("0.1, 4", "0.5, 4"),
        ("x ** 2", "abs(x)"),
        ("* 2", "* 3"),
        ("[8, 4]", "[8, 5]"),
        ("(10,", "(11,"),
    )
    assert anonymous == ["the value of RATE was 0.1 and is 0.5"]
    assert sorted(function) == [
        "the argument epochs was 10 and is 11",
        "the source of Model.forward differs",
        "the source of loss differs",
        "the value of RATE was 0.1 and is 0.5",
        "the value of options.layers[1] was 4 and is 5",
    ]


class Trainer:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, rank):
        return self.rate


def closure(rate):
    return lambda rank: rate


def train(rank, *rates, **config):
    return rates, config


@pytest.mark.parametrize(
    "call",
    [
        lambda rate: (Trainer(rate), (), {}),
        lambda rate: (Trainer(rate).__call__, (), {}),
        lambda rate: (closure(rate), (), {}),
        lambda rate: (partial(train, rate=rate), (), {}),
        lambda rate: (train, (rate,), {}),
        lambda rate: (train, (), {"config": {"optimiser": {"name": f"sgd-{rate}"}}}),
        lambda rate: (train, ([0] * 1000 + [rate],), {}),
        lambda rate: (train, ([object()] * 1000 + [{rate}],), {}),
        lambda rate: (train, ({(key, 0): rate for key in range(1000)},), {}),
        lambda rate: (train, (bytes(rate),), {}),
        lambda rate: (train, (), {f"option-{rate}": True}),
        lambda rate: (lambda *all: all, (rate,), {}),
    ],
)
def test_a_value_is_found_wherever_it_is_given(call):
    assert not differences(describe(*call(1)), describe(*call(1)))
    assert differences(describe(*call(1)), describe(*call(2)))


def test_a_value_that_contains_itself():
    loop = []
    loop += [loop, loop]
    assert not differences(describe(train, (loop,), {}), describe(train, (loop,), {}))


def run_script(tmp_path, text, has_file=True):
    """What a script's ``train`` is, whose ``RATE`` is each of 1, 1 and 2."""
    found = []
    for n, rate in enumerate((1, 1, 2)):
        file, names = tmp_path / f"script{n}.py", {"__name__": "script"}
        source = "import functools, time\n" + dedent(text).replace("RATE", str(rate))
        if has_file:
            file.write_text(source)
        names["config"] = config = ModuleType("config")
        config.__file__, config.rate = str(tmp_path / "config.py"), rate
        exec(compile(source, file, "exec"), names)
        found.append(describe(names["train"], (), {}))
    return [differences(found[0], other) for other in found[1:]]


SCRIPTS = {
    "module": "train = lambda rank: config.rate",
    "partial": """
        optimiser = functools.partial(dict, rate=RATE)
        def train(rank): return optimiser()
    """,
    "default": """
        rate = RATE
        def step(rate=rate): return rate
        def train(rank): return step()
    """,
    "cached": """
        @functools.cache
        def step(): return RATE
        def train(rank): return step()
    """,
    "decorator": """
        def with_rate(rate, function):
            @functools.wraps(function)
            def wrapper(rank): return function(rank) * rate
            return wrapper
        def train(rank): return 1
        train = with_rate(RATE, train)
    """,
    "base class": """
        class Base:
            def __call__(self, rank): return RATE
        class Trainer(Base): pass
        train = Trainer()
    """,
    "property": """
        class Model:
            @property
            def rate(self): return RATE
        def train(rank): return Model().rate
    """,
    "two lambdas": """
        first = lambda: RATE
        second = lambda: 0
        def train(rank): return first() + second()
    """,
    "clocks": """
        started = time.monotonic() - 1e-10, time.perf_counter() - 1e-10
        def train(rank): return started, RATE
    """,
}


@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_change_is_found_however_the_function_gets_at_it(tmp_path, name, has_file):
    same, changed = run_script(tmp_path, SCRIPTS[name], has_file)
    assert not same
    assert changed


def test_the_state_of_an_installed_module_is_no_difference(monkeypatch):
    def train(rank):
        return sys.argv, tempfile.tempdir

    before = describe(train, (), {})
    monkeypatch.setattr(sys, "argv", ["--size=3"])
    monkeypatch.setattr(tempfile, "tempdir", "elsewhere")
    assert not differences(before, describe(train, (), {}))


def test_a_large_nested_value_is_one_fact():
    assert len(describe(train, ([[[1] * 20] * 20] * 20,), {})) < 10
