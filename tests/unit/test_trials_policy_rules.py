"""What the policies decide, and how their answers are checked."""

import math
import pickle

import pytest
from trainables import Bare, Walk

from dask_gang import GangError
from dask_gang.trials import ASHA, Decision, SuccessiveHalving, TrialRunner
from dask_gang.trials._policies import CheckedPolicy
from dask_gang.trials._trial import TrialState


def new_trials(count, **options):
    """Trials of a runner that never runs."""
    runner = TrialRunner(Walk, metric="loss", **options)
    return [TrialState.of(runner.add_trial({})) for _ in range(count)]


def go_on(policy, trial, curve):
    """Give a trial its next losses until the policy or ``max_steps`` holds it, and say which."""
    for loss in curve[len(trial.results) :]:
        trial.results.append({"loss": loss})
        if (verdict := policy.verdict(trial, trial.results[-1])) != "continue":
            return verdict


def steps(policy, curves, **options):
    """How far each trial gets if they run one after another."""
    policy = CheckedPolicy(policy, Walk)
    running = trials = new_trials(len(curves), max_steps=len(curves[0]), **options)
    paused = []
    while paused := paused + [t for t in running if go_on(policy, t, curves[t.id]) == "pause"]:
        decisions = policy.choose(paused, trials)
        running = [trial for trial in decisions if decisions[trial] is Decision.CONTINUE]
        paused = [trial for trial in paused if trial not in decisions]
    return [len(trial.results) for trial in trials]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_asha_compares_with_the_trials_so_far(mode, sign):
    curves = [[sign * loss] * 8 for loss in [5, 6, 1, 4, 2, math.nan]]
    policy = pickle.loads(pickle.dumps(ASHA(min_steps=1, reduction_factor=2)))
    for _ in range(2):  # A policy keeps runners apart.
        assert steps(policy, curves, mode=mode) == [8, 1, 8, 8, 8, 1]


def test_asha_stops_at_later_rungs_too():
    assert steps(ASHA(1, 2), [[5, 1, 1, 1, 1], [4, 2, 0, 0, 0], [3, 0, 0, 9, 0]]) == [5, 2, 4]


def test_of_trials_that_tie_asha_lets_all_go_on_and_successive_halving_the_older():
    assert steps(ASHA(1, 2), [[0] * 4] * 4) == [4] * 4
    assert steps(SuccessiveHalving(1, 2), [[0] * 4] * 4) == [4, 2, 1, 1]


def test_a_reduction_factor_of_one_is_refused():
    with pytest.raises(ValueError, match="reduction_factor"):
        ASHA(reduction_factor=1)


class Pauses:
    def on_result(self, trial, result):
        return Decision.PAUSE


class Never(Pauses):
    def choose(self, paused):
        return {}


class Splits(Pauses):
    def choose(self, paused):
        return paused, []


@pytest.mark.parametrize(
    ("policy", "error", "facts"),
    [
        (Never(), GangError, r"Never\.choose.* none .* 1 paused"),
        (Splits(), TypeError, r"Splits\.choose.* a dict"),
    ],
)
def test_a_choice_that_cannot_work_says_so(policy, error, facts):
    with pytest.raises(error, match=facts):
        steps(policy, [[0, 0]])


def test_a_trainable_that_cannot_save_is_not_paused():
    with pytest.raises(TypeError, match=r"pause trial 0.*Bare.*save\(\)"):
        go_on(CheckedPolicy(Pauses(), Bare), *new_trials(1), [0])
