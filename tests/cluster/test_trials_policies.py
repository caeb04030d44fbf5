"""Policies in a running search. tests/unit/test_trials_policy_rules.py has their rules."""

import math

import pytest
import trainables
from trainables import Walk, is_free, seeds, walk

from dask_gang import GangError
from dask_gang.trials import ASHA, Decision, SuccessiveHalving, TrialRunner

lab = trainables.lab


@pytest.fixture
def client(shared_client):
    return shared_client


def starts(*values):
    """Walks that keep the order of their starts."""
    return [{"seed": seed, "start": 100 * value} for seed, value in enumerate(values)]


def steps(runner):
    return [len(trial.results) for trial in runner.trials]


def test_asha_stops_trials(client, lab):
    search = starts(-5, -6, -1, -4, -2, math.nan)
    options = {"mode": "max", "max_steps": 8, "workers_per_trial": 4}
    runner = TrialRunner(Walk, metric="loss", policy=ASHA(1, 2), search=search, **options)
    runner.run()
    assert steps(runner) == [8, 1, 8, 8, 8, 1]
    assert runner.best.id == 2


def test_successive_halving_pauses_and_resumes_the_best(client, lab):
    search = starts(7, 3, 8, 0, math.nan, 5, 1, 6, 4)
    runner = TrialRunner(
        Walk, metric="loss", max_steps=9, policy=SuccessiveHalving(), search=search
    )
    runner.run()
    assert steps(runner) == [1, 3, 1, 9, 1, 1, 3, 1, 1]
    assert runner.best.results == walk(3, 9)
    assert {trial.status for trial in runner.trials} == {"TERMINATED"}
    assert lab.count("step") == sum(steps(runner)) and lab.count("load") == 4
    assert lab.count("setup") <= 4 and is_free(client)


def test_successive_halving_goes_on_without_failed_and_held_trials(client, lab):
    lab.faults["step", 0, 1].append(ValueError("diverged"))
    lab.faults["save", 1, 1].append(OSError("once"))
    lab.faults["step", 0, 1] *= 2
    runner = TrialRunner(
        Walk, metric="loss", max_steps=4, policy=SuccessiveHalving(1, 2), max_failures=1
    )
    held = [runner.add_trial(config) for config in starts(0, 1, 2, 3, 4)][-1]
    gate = lab.gates["setup", 4]
    runner.start_trial(held)
    runner.pause_trial(held)
    gate.open()
    runner.run()
    assert steps(runner) == [0, 4, 2, 1, 0]
    assert (runner.trials[0].status, held.status) == ("ERROR", "PAUSED")


class Pauses:
    def on_result(self, trial, result):
        return Decision.PAUSE


def test_without_choose_paused_trials_take_turns(client, lab):
    runner = TrialRunner(Walk, metric="loss", max_steps=3, policy=Pauses(), search=seeds(6))
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(seed, 3) for seed in range(6)]
    assert (lab.count("step"), lab.count("load")) == (18, 12)


def test_choose_may_just_list_trials_and_may_add_some(client, lab):
    class OneByOne(Pauses):
        def choose(self, paused):
            if len(runner.trials) > 2:
                return paused[0] if paused[0].id else paused[:1]
            runner.add_trial({"seed": 2})
            return []

    runner = TrialRunner(Walk, metric="loss", max_steps=2, policy=OneByOne(), search=seeds(2))
    runner.run()
    assert steps(runner) == [2, 2, 2]


def test_a_policy_that_cannot_work_ends_the_run(client, lab):
    class Never(Pauses):
        def choose(self, paused):
            return {}

    class Meddles:
        def on_result(self, trial, result):
            runner.stop_trial(trial)

    for policy, facts in [(Never(), r"Never\.choose.* none"), (Meddles(), "returns a Decision")]:
        runner = TrialRunner(Walk, metric="loss", policy=policy, search=seeds(1))
        with pytest.raises(GangError, match=facts):
            runner.run()
