"""What a trial runner refuses, and what it does before it has a cluster."""

import sys
import threading

import pytest
from trainables import Bare, Walk

from dask_gang.trials import ASHA, PBT, OptunaSearch, SuccessiveHalving, Trainable, TrialRunner


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trainable": Walk()}, TypeError, "subclass of Trainable"),
        ({"trainable": Trainable}, TypeError, "must define step"),
        ({"trainable": dict}, TypeError, "a function or a subclass"),
        ({"trainable": lambda: 1}, TypeError, r"must take \(config, trial\)"),
        ({"trainable": lambda config: (yield)}, TypeError, "plain function"),
        ({"trainable": lambda config: 1, "checkpoint_every": 1}, TypeError, "takes no trial"),
        ({"keep_best": -1}, ValueError, "keep_best"),
        ({"best_of": "done"}, ValueError, "'all' or 'finished'"),
        ({"time_budget": "soon"}, ValueError, "time_budget"),
        ({"max_concurrent": 0}, ValueError, "max_concurrent"),
        ({"priority": "high"}, TypeError, "priority"),
        ({"env": {"A": "1"}}, ValueError, "env needs isolation"),
        ({"metric": None}, TypeError, "metric"),
        ({"mode": "minimize"}, ValueError, "'min' or 'max'"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"max_failures": -1}, ValueError, "max_failures"),
        ({"workers_per_trial": 1.5}, TypeError, "workers_per_trial"),
        ({"resources": {"GPU": 0}}, ValueError, "GPU"),
        ({"max_resource_requests": 0}, ValueError, "max_resource_requests"),
        ({"reuse_actors": "no"}, TypeError, "reuse_actors"),
        ({"num_trials": 3}, ValueError, "search"),
        ({"search": {"lr": [1, 2]}}, TypeError, "iterable of configurations"),
        ({"policy": ASHA}, TypeError, r"such as ASHA\(\)"),
        ({"trainable": Bare, "policy": SuccessiveHalving()}, TypeError, r"define save\(\)"),
        ({"trainable": Bare, "checkpoint_every": 2}, TypeError, r"define save\(\)"),
        ({"client": "tcp://127.0.0.1:1"}, TypeError, "client"),
        ({"path": 3}, TypeError, "path"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        TrialRunner(**{"trainable": Walk, "metric": "loss", "path": tmp_path / "x", **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, {}), "interval"),
        ((1, ["lr"]), "must be a dict"),
        ((1, {"lr": 0.1}), "list of choices"),
        ((1, {"lr": []}), "no choices"),
        ((1, {"lr": (1, 0)}), r"\(low, high\)"),
        ((1, {}, 0.6), "quantile"),
    ],
)
def test_bad_arguments_of_pbt(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PBT(*arguments)


def test_bad_trials_are_not_added():
    runner = TrialRunner(Walk, metric="loss")
    with pytest.raises(TypeError, match="must be a dict"):
        runner.add_trial([1])
    with pytest.raises(TypeError, match="cannot be pickled"):
        runner.add_trial({"lock": threading.Lock()})
    with pytest.raises(ValueError, match="workers"):
        runner.add_trial({}, workers=0)
    assert runner.trials == []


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


def test_the_table_stays_small():
    runner = TrialRunner(Walk, metric="loss")
    for seed in range(1000):
        runner.add_trial({"seed": seed, **{f"p{n}": "x" * 1000 for n in range(20)}})
    assert len(runner._repr_html_()) < 30_000 and "and 988 more" in runner._repr_html_()
