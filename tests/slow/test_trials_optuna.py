"""Search through Optuna."""

import json

import pytest
import trainables
from clusters import until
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


def echo(config, trial):
    trial.report(config["x"], checkpoint=config["x"])
    trial.report(config["x"], checkpoint=config["x"])


def finite_search(optuna, kind, storage=None):
    samplers = optuna.samplers
    grid = samplers.GridSampler({"x": list(range(9))})
    sampler = grid if kind == "grid" else samplers.BruteForceSampler(seed=0)
    study = optuna.create_study(
        sampler=sampler, storage=storage, study_name="s", load_if_exists=True
    )
    return OptunaSearch(study, lambda trial: {"x": trial.suggest_int("x", 0, 8)})


@pytest.mark.parametrize("kind", ["grid", "brute force"])
def test_a_sampler_that_runs_out_ends_the_search(client, optuna, kind):
    search = finite_search(optuna, kind)
    runner = TrialRunner(echo, metric="loss", search=search, time_budget="1h")
    runner.run()
    assert sorted(trial.config["x"] for trial in runner.trials) == list(range(9))
    assert [trial.state.name for trial in search.study.trials] == ["COMPLETE"] * 9


@pytest.mark.parametrize("kind", ["grid", "brute force"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_restored_grid_has_each_point_once(client, optuna, tmp_path, kind, stored):
    storage = optuna.storages.InMemoryStorage() if stored else None
    search = finite_search(optuna, kind, storage)
    with TrialRunner(echo, metric="loss", search=search, num_trials=99, path=tmp_path) as first:
        step_until(first, lambda: len(first.trials) == 3)
    until(lambda: not first._engine.search.busy)  # What it is still asking for reaches no journal.
    runner = TrialRunner.restore(tmp_path, echo, search=finite_search(optuna, kind, storage))
    runner.run()
    assert sorted(trial.config["x"] for trial in runner.trials) == list(range(9))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("given_by", ["space", "sampler"])
def test_constraints_decide_the_best_and_survive_a_restore(client, optuna, tmp_path, given_by):
    if given_by == "space" and not hasattr(optuna.Trial, "set_constraint"):
        pytest.skip("needs Optuna 5")

    def constrained(trial):
        trial.set_user_attr("lack", 5 - trial.suggest_int("x", 0, 9))
        trial.set_user_attr("not for a journal", json.loads("[" * 150 + "]" * 150))
        if given_by == "space":
            trial.set_constraint("large enough", trial.user_attrs["lack"])

    def search():
        check = (lambda t: [t.user_attrs["lack"]]) if given_by == "sampler" else None
        sampler = optuna.samplers.TPESampler(constraints_func=check)
        return OptunaSearch(optuna.create_study(sampler=sampler), constrained)

    old, new = search(), search()
    for x in (7, 5, 1, 6, 0):
        old.study.enqueue_trial({"x": x})
    runner = TrialRunner(echo, metric="loss", search=old, num_trials=5, path=tmp_path)
    runner.run()
    with TrialRunner.restore(tmp_path, echo) as restored:
        assert runner.best.checkpoint == restored.best.checkpoint == 5
    TrialRunner.restore(tmp_path, echo, search=new).run()
    assert old.study.best_params == new.study.best_params == {"x": 5}


class Layer:
    """An instance equals only itself, which Optuna's own TPESampler cannot work with."""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", ["tpe", "grid"])
def test_choices_of_any_type_come_back(client, optuna, tmp_path, as_dict, kind):
    def search():
        choices = [(1, 2), [3], Layer() if kind == "grid" else {}, Layer, b"x", None]
        tpe = optuna.samplers.TPESampler(n_startup_trials=1, multivariate=False)
        sampler = tpe if kind == "tpe" else optuna.samplers.GridSampler({"c": choices})
        space = {"c": optuna.distributions.CategoricalDistribution(choices)}
        function = lambda trial: {"c": trial.suggest_categorical("c", choices)}  # noqa: E731
        return OptunaSearch(optuna.create_study(sampler=sampler), space if as_dict else function)

    def indices(search):
        return [t.distributions["c"].to_internal_repr(t.params["c"]) for t in search.study.trials]

    old, new = search(), search()
    TrialRunner(lambda config: 1, metric="loss", search=old, num_trials=4, path=tmp_path).run()
    TrialRunner.restore(tmp_path, lambda config: 1, search=new, num_trials=6).run()
    assert indices(new)[:4] == indices(old) and len(new.study.trials) == 6
    assert kind == "tpe" or sorted(indices(new)) == list(range(6))


def test_a_study_hears_of_a_trial_that_runs_again(client, lab, optuna, tmp_path):
    lab.faults["step", 0, 1].append(OSError("flaky"))
    search = OptunaSearch(optuna.create_study(), space)
    TrialRunner(Walk, metric="loss", max_steps=1, search=search, num_trials=2, path=tmp_path).run()
    runner = TrialRunner.restore(tmp_path, Walk, search=search, retry_errors=True)
    runner.run()
    failed, _, again = search.study.trials
    assert (failed.state.name, again.params, again.value) == (
        "FAIL",
        failed.params,
        runner.trials[0].score,
    )


def test_a_time_budget_ends_an_endless_study(client, lab, optuna):
    search = OptunaSearch(optuna.create_study(), space)
    runner = TrialRunner(Walk, metric="loss", max_steps=2, search=search, time_budget=1)
    runner.run()
    assert runner.best.checkpoint[2] == runner.best.score
    assert all(trial.state.is_finished() for trial in search.study.trials)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_wider_grid_runs_each_new_point_once(client, optuna, tmp_path, is_stored):
    storage = optuna.storages.InMemoryStorage() if is_stored else None

    def search(*values):
        sampler = optuna.samplers.GridSampler({"x": values, "y": [0, 1]})
        study = optuna.create_study(
            storage=storage, sampler=sampler, study_name="grid", load_if_exists=True
        )
        return OptunaSearch(study, dict.fromkeys("xy", optuna.distributions.IntDistribution(0, 9)))

    def loss(config):
        return config["x"]

    TrialRunner(loss, metric="loss", search=search(2, 4), num_trials=99, path=tmp_path).run()
    runner = TrialRunner.restore(tmp_path, loss, search=search(1, 2, 3))
    runner.run()
    points = sorted((trial.config["x"], trial.config["y"]) for trial in runner.trials)
    assert points == [(x, y) for x in (1, 2, 3, 4) for y in (0, 1)]
