"""Pickles that a release made of what users store open, and the objects work."""

import pickle

import pytest
from public_api import RELEASES
from trainables import walk

import dask_gang
from dask_gang import GangError, trials


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def load(request):
    return lambda name: pickle.loads((request.param / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "caught_as"),
    [
        ("GangError", GangError),
        ("DeadlockError", dask_gang.DeadlockError),
        ("InfeasibleError", dask_gang.InfeasibleError),
        ("LeaseLostError", dask_gang.LeaseLostError),
        ("WorkerLostError", dask_gang.WorkerLostError),
        ("WaitTimeoutError", TimeoutError),
        ("IllegalCall", ValueError),
        ("JournalError", GangError),
        ("ExperimentExistsError", FileExistsError),
        ("NoExperimentError", FileNotFoundError),
    ],
)
def test_errors(load, name, caught_as):
    error = load(name)
    assert isinstance(error, caught_as) and isinstance(error, GangError)
    assert str(error) == "the cause"


def test_trial(load):
    trial = load("Trial")
    assert isinstance(trial, trials.Trial) and trial.status is trials.TrialStatus.TERMINATED
    assert (trial.id, trial.config, trial.error, trial.failures) == (0, {"seed": 0}, None, 0)
    assert trial.results == walk(0, 2) and trial.score == trial.results[-1]["loss"]
    assert "2 steps" in repr(trial)


@pytest.mark.parametrize(
    ("name", "decision"), [("ASHA", "CONTINUE"), ("SuccessiveHalving", "PAUSE")]
)
def test_policies(load, name, decision):
    policy, trial = load(name), load("Trial")
    assert isinstance(policy, getattr(trials, name))
    assert (policy.min_steps, policy.reduction_factor) == (2, 4)
    assert policy.on_result(trial, trial.results[-1]) is trials.Decision[decision]


@pytest.mark.parametrize("name", ["TrialStatus", "Decision"])
def test_enums(load, name):
    members = load(name)
    assert members and all(member is getattr(trials, name)[member.name] for member in members)


@pytest.mark.parametrize("load", RELEASES[1:], ids=lambda release: release.name, indirect=True)
def test_what_came_after_the_first_release(load):
    for name in ("Checkpoint", "Preempted", "RankExit", "Stalled", "TimeLimit"):
        error = load(f"{name}Error")
        assert isinstance(error, getattr(dask_gang, f"{name}Error")) and str(error) == "the cause"
    assert isinstance(policy := load("PBT"), trials.PBT) and policy.interval == 2


def test_classes_by_reference(load):
    """The pickle of a user's subclass, or of an instance of it, names its base class this way."""
    classes = load("trial-classes")
    assert "Trainable" in classes
    assert classes == {name: getattr(trials, name) for name in classes}
