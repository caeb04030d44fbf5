"""No mutation, search, policy or trainable changes a configuration or result that is another's."""

from types import SimpleNamespace

import numpy as np
import pytest

from dask_gang.trials import PBT, Decision, OptunaSearch, TrialRunner


@pytest.fixture
def client(shared_client):
    return shared_client


class Plain:
    def __init__(self, rate):
        self.rate = rate


HOLDERS = {
    "dict": lambda rate: {0: rate},
    "list": lambda rate: [rate],
    "array": lambda rate: np.array([rate]),
    "large array": lambda rate: np.full(2**18, rate),
    "namespace": lambda rate: SimpleNamespace(rate=rate),
    "object": Plain,
}


def rate_of(holder):
    return holder.rate if hasattr(holder, "rate") else holder[0]


def set_rate(holder, rate):
    if hasattr(holder, "rate"):
        holder.rate = rate
    else:
        holder[0] = rate
    return holder


def train(config, trial):
    while True:
        trial.report({"loss": rate_of(config["held"])}, checkpoint=0)


def run(**options):
    runner = TrialRunner(train, metric="loss", **options)
    runner.run()
    return runner


def losses(runner):
    return [[result["loss"] for result in trial.results] for trial in runner.trials]


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_mutation_that_works_in_place_changes_only_the_heir(client, kind):
    search = [{"held": HOLDERS[kind](rate)} for rate in (1.0, 9.0)]
    policy = PBT(1, {"held": lambda held: set_rate(held, 2 * rate_of(held))}, quantile=0.5)
    runner = run(max_steps=3, search=search, policy=policy)
    assert losses(runner) == [[1, 1, 1], [9, 2, 2]]
    shown = [[rate_of(r["config"]["held"]) for r in trial.results] for trial in runner.trials]
    assert shown == losses(runner) and rate_of(search[0]["held"]) == 1


@pytest.mark.parametrize("kind", ["dict", "object"])
def test_a_mutation_may_return_the_same_value_each_time(client, kind):
    held = HOLDERS[kind](10.0)
    policy = PBT(1, {"held": lambda: set_rate(held, rate_of(held) + 1)}, quantile=0.5)
    search = [{"held": HOLDERS[kind](rate)} for rate in (1.0, 2.0, 3.0, 4.0)]
    assert losses(run(max_steps=2, search=search, policy=policy))[2:] == [[3, 11], [4, 12]]


@pytest.mark.parametrize("kind", ["dict", "array", "namespace", "object"])
def test_a_generator_may_change_what_it_gave(client, kind):
    held = HOLDERS[kind](0.0)
    runner = run(max_steps=1, search=({"held": set_rate(held, rate)} for rate in (1, 2, 3)))
    assert losses(runner) == [[1], [2], [3]]
    assert [rate_of(trial.config["held"]) for trial in runner.trials] == [1, 2, 3]


@pytest.mark.slow
def test_an_optuna_space_may_change_what_it_gave_and_keeps_its_choices(client):
    optuna = pytest.importorskip("optuna")
    held, choice = Plain(0), Plain(0)

    def space(trial):
        with pytest.warns(UserWarning, match="Choices"):
            chosen = trial.suggest_categorical("choice", [choice])
        return {"held": set_rate(held, trial.number), "choice": chosen}

    runner = run(max_steps=1, search=OptunaSearch(optuna.create_study(), space), num_trials=3)
    assert [trial.config["held"].rate for trial in runner.trials] == [0, 1, 2]
    assert runner.best.config["choice"] is choice


def test_a_policy_or_trainable_that_changes_a_configuration_leaves_the_others(client):
    class Meddle:
        def on_result(self, trial, result):
            trial.config["held"].rate += 10
            return Decision.CONTINUE

    def meddle(config):
        config["held"].rate += 1
        return config["held"].rate

    search = [{"held": SimpleNamespace(rate=0)}] * 3
    runner = TrialRunner(meddle, metric="loss", search=search, policy=Meddle(), max_concurrent=1)
    runner.run()
    assert losses(runner) == [[1]] * 3 and search[0]["held"].rate == 0


@pytest.mark.parametrize("kind", ["array", "namespace", "object"])
def test_a_caller_may_change_what_it_added(client, kind):
    held, runner = HOLDERS[kind](0.0), TrialRunner(train, metric="loss", max_steps=1)
    for rate in (1, 2):
        runner.add_trial({"held": set_rate(held, rate)})
    runner.run()
    assert losses(runner) == [[1], [2]]


def test_a_lineage_keeps_its_configuration_when_the_trials_changes(client, tmp_path):
    search = [{"held": [rate]} for rate in (1, 9)]
    policy = PBT(1, {"held": [[5]]}, quantile=0.5)
    live = run(max_steps=2, search=search, policy=policy, path=tmp_path)
    with TrialRunner.restore(tmp_path, train) as restored:
        for heir in (live.trials[1], restored.trials[1]):
            heir.config["held"][0] = 7
            assert heir.lineage[0].config == heir.results[1]["config"] == {"held": [5]}
