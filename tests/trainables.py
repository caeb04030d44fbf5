"""Trainables for the tests of trials, and ways to watch and hold them on in-process workers."""

import math
import os
import random
import signal
import threading
from collections import defaultdict
from pathlib import Path

import pytest
from clusters import PATIENCE
from distributed import get_worker

import dask_gang
from dask_gang.trials import Trainable, TrialRunner


class Gate:
    """Holds a trainable at one point until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def pass_through(self):
        self.reached.set()
        assert self.opened.wait(PATIENCE)

    def wait(self):
        assert self.reached.wait(PATIENCE)

    def open(self):
        self.opened.set()


class Lab:
    """Points are tuples such as ``("setup", seed)`` and ``("step", seed, 3)``."""

    def __init__(self):
        self.visits = []
        self.gates = defaultdict(Gate)
        self.faults = defaultdict(list)

    def visit(self, *point):
        self.visits.append(point)
        if point in self.gates:
            self.gates[point].pass_through()
        if self.faults.get(point):
            raise self.faults[point].pop()

    def count(self, *start):
        return sum(point[: len(start)] == start for point in self.visits)


current = Lab()


@pytest.fixture
def lab():
    global current
    current = Lab()
    yield current
    for gate in current.gates.values():
        gate.open()


class Bare(Trainable):
    """A random walk, in which one lost or repeated step changes all later results."""

    def setup(self, config):
        self.lab = current
        self.lab.visit("setup", config["seed"])
        self.begin(config)

    def begin(self, config):
        self.random = random.Random(config["seed"])
        self.steps, self.position = 0, config.get("start", 0)

    def step(self):
        self.steps += 1
        self.lab.visit("step", self.config["seed"], self.steps)
        self.position += self.random.random()
        return {"loss": self.position, "n": self.steps}

    def cleanup(self):
        self.lab.visit("cleanup")


class Walk(Bare):
    def reset(self, config):
        self.lab.visit("reset", config["seed"])
        self.begin(config)
        return True

    def save(self):
        self.lab.visit("save", self.config["seed"], self.steps)
        return self.random, self.steps, self.position

    def load(self, state):
        self.lab.visit("load", self.config["seed"])
        self.random, self.steps, self.position = state


def walking(config, trial):
    """`Walk` as a function, which returns after ``config["steps"]`` steps."""
    seed = config["seed"]
    generator, steps, position = trial.checkpoint or (
        random.Random(seed),
        0,
        config.get("start", 0),
    )
    try:
        while steps != config.get("steps"):
            steps += 1
            current.visit("step", seed, steps)
            position += generator.random()
            is_due = steps % config.get("every", 1) == 0
            state = (generator, steps, position) if is_due else None
            trial.report({"loss": position, "n": steps}, checkpoint=state)
    finally:
        current.visit("left", seed)


class Located(Walk):
    def step(self):
        return {**super().step(), "worker": get_worker().address, "gang": list(self.gang.workers)}


class Mortal(Walk):
    """Kills its process, once, at the step ``die_at``."""

    def step(self):
        if self.steps + 1 == self.config.get("die_at") and not Path(self.config["mark"]).exists():
            Path(self.config["mark"]).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step()


class Scripted(Trainable):
    """Returns the results that its configuration lists."""

    def setup(self, config):
        self.results = iter(config["results"])

    reset = setup

    def step(self):
        return next(self.results)


@pytest.fixture
def runner(client):
    """A runner with a trial of each outcome. The best one has markup in its name."""
    runner = TrialRunner(Scripted, metric="loss", max_steps=2)
    for name, losses in [
        ("a", [3, 2]),
        ("<img src=x>\x1b[2J", [4, 1]),
        ("c", [0, math.nan]),
        ("d", [0]),
    ]:
        results = [{"loss": loss, "status": "fine"} for loss in losses]
        runner.add_trial({"name": name, "results": results})
    runner.run()
    runner.add_trial({"name": "e"})
    return runner


def walk(seed, steps, start=0):
    """What an undisturbed `Walk` returns."""
    generator, results = random.Random(seed), []
    for n in range(1, steps + 1):
        start += generator.random()
        results.append({"loss": start, "n": n})
    return results


def seeds(count):
    return [{"seed": seed} for seed in range(count)]


def step_until(runner, condition):
    while not condition():
        assert not runner.finished
        runner.step()


def step_to(runner, trial, gate, results):
    """Step until the trial has that many results, and its next call is held at the gate."""
    step_until(runner, lambda: len(trial.results) == results)
    gate.wait()


def is_free(client):
    report = dask_gang.status(client)
    return not report.holders and not report.waiters


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "dask_gang"]
