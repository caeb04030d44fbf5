"""Policies, and search through Optuna."""

import math
import pickle
import sys

import pytest
import trainables
from trainables import Bare, Scripted, Walk, is_free, seeds, step_until, walk

from dask_gang import GangError
from dask_gang.trials import ASHA, Decision, OptunaSearch, SuccessiveHalving, TrialRunner

lab = trainables.lab


def starts(*values):
    """Walks that keep the order of their starts."""
    return [{"seed": seed, "start": 100 * value} for seed, value in enumerate(values)]


def steps(runner):
    return [len(trial.results) for trial in runner.trials]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_asha_compares_with_the_trials_so_far(client, lab, mode):
    sign = 1 if mode == "min" else -1
    search = starts(*(sign * value for value in [5, 6, 1, 4, 2, math.nan]))
    policy = pickle.loads(pickle.dumps(ASHA(min_steps=1, reduction_factor=2)))
    for _ in range(2):  # A policy keeps runners apart.
        runner = TrialRunner(
            Walk,
            metric="loss",
            mode=mode,
            max_steps=8,
            policy=policy,
            search=search,
            workers_per_trial=4,
        )
        runner.run()
        assert steps(runner) == [8, 1, 8, 8, 8, 1]
        assert runner.best.id == 2


def test_asha_stops_at_later_rungs_too(client):
    curves = [[5, 1, 1, 1, 1], [4, 2, 0, 0, 0], [3, 0, 0, 9, 0]]
    search = [{"results": [{"loss": loss} for loss in curve]} for curve in curves]
    runner = TrialRunner(
        Scripted, metric="loss", max_steps=5, policy=ASHA(1, 2), search=search, workers_per_trial=4
    )
    runner.run()
    assert steps(runner) == [5, 2, 4]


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


def test_policies_that_cannot_work_say_so(client, lab):
    class Never(Pauses):
        def choose(self, paused):
            return {}

    class Splits(Pauses):
        def choose(self, paused):
            return paused, []

    class Meddles:
        def on_result(self, trial, result):
            runner.stop_trial(trial)

    for trainable, policy, error, message in [
        (Walk, Never(), GangError, r"Never.choose\(\) resumed and stopped none of its 1 paused"),
        (Walk, Splits(), TypeError, r"Splits.choose\(\) must return a dict from trials"),
        (Bare, Pauses(), TypeError, r"pause trial 0, but Bare does not define save\(\)"),
        (Walk, Meddles(), GangError, "returns a Decision"),
    ]:
        runner = TrialRunner(trainable, metric="loss", policy=policy, search=seeds(1))
        with pytest.raises(error, match=message):
            runner.run()
    with pytest.raises(ValueError, match="reduction_factor"):
        ASHA(reduction_factor=1)


@pytest.mark.parametrize(
    ("module", "use", "advice"),
    [
        ("optuna", lambda runner: OptunaSearch(None, {}), r"dask-gang\[optuna\]"),
        ("matplotlib.collections", TrialRunner.plot, r"dask-gang\[plot\]"),
        ("pandas", TrialRunner.to_dataframe, "pip install pandas"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, module, use, advice):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=advice):
        use(TrialRunner(Walk, metric="loss"))


@pytest.fixture
def optuna():
    return pytest.importorskip("optuna")


def space(trial):
    return {"seed": trial.number, "start": trial.suggest_float("start", 0, 100)}


@pytest.mark.extras
def test_optuna_hears_how_each_trial_ended(client, lab, optuna):
    class StopsTheSecond:
        def on_result(self, trial, result):
            return Decision.STOP if trial.id == 1 else Decision.CONTINUE

    lab.faults["step", 2, 1].append(ValueError("diverged"))
    study = optuna.create_study()
    runner = TrialRunner(
        Walk,
        metric="loss",
        max_steps=3,
        policy=StopsTheSecond(),
        search=OptunaSearch(study, space),
        num_trials=5,
    )
    runner.run()
    states = [trial.state.name for trial in study.trials]
    assert states == ["COMPLETE", "PRUNED", "FAIL", "COMPLETE", "COMPLETE"]
    assert study.trials[1].intermediate_values == {1: runner.trials[1].score}
    assert [study.trials[n].value for n in (0, 3, 4)] == [runner.trials[n].score for n in (0, 3, 4)]


@pytest.mark.extras
def test_optuna_with_distributions_constants_and_a_grid(client, lab, optuna):
    sampler = optuna.samplers.GridSampler({"seed": [1, 2, 3]})
    study = optuna.create_study(sampler=sampler, direction="maximize")
    search = OptunaSearch(study, {"seed": optuna.distributions.IntDistribution(1, 3), "start": 7})
    with pytest.raises(ValueError, match="direction='minimize'"):
        TrialRunner(Walk, metric="loss", search=search, num_trials=3)
    with pytest.raises(ValueError, match="needs num_trials"):
        TrialRunner(Walk, metric="loss", mode="max", search=search)
    runner = TrialRunner(Walk, metric="loss", mode="max", max_steps=1, search=search, num_trials=3)
    runner.run()
    assert {(t.config["seed"], t.config["start"]) for t in runner.trials} == {
        (1, 7),
        (2, 7),
        (3, 7),
    }
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 3
    assert study.best_value == runner.best.score


@pytest.mark.extras
@pytest.mark.parametrize("stored", [False, True])
def test_optuna_after_a_restore(client, lab, optuna, tmp_path, stored):
    def search():
        study = optuna.create_study(
            study_name="walks",
            storage=f"sqlite:///{tmp_path}/study.db" if stored else None,
            sampler=optuna.samplers.RandomSampler(seed=0),
            load_if_exists=True,
        )
        return OptunaSearch(study, space)

    path = tmp_path / "run"
    options = {"max_steps": 20, "num_trials": 10, "path": path}
    with TrialRunner(Walk, metric="loss", search=search(), **options) as first:
        step_until(first, lambda: any(trial.status == "TERMINATED" for trial in first.trials))
    again = search()
    runner = TrialRunner.restore(path, Walk, search=again)
    runner.run()
    complete = again.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert sorted(t.value for t in complete) == sorted(t.score for t in runner.trials)
    assert len({trial.config["start"] for trial in runner.trials}) == 10
