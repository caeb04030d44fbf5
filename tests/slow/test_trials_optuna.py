"""Search through Optuna."""

import pytest
import trainables
from trainables import Walk, step_until

from dask_gang.trials import Decision, OptunaSearch, TrialRunner

lab = trainables.lab


@pytest.fixture
def optuna():
    return pytest.importorskip("optuna")


def space(trial):
    return {"seed": trial.number, "start": trial.suggest_float("start", 0, 100)}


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
