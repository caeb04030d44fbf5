"""Functions as trainables, and population based training."""

import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import trainables
from clusters import until
from distributed import get_client, get_worker
from journals import summary
from trainables import is_free, notices, seeds, step_to, step_until, walk, walking

from dask_gang import MultiLock, status
from dask_gang.trials import ASHA, PBT, SuccessiveHalving, Trainable, TrialRunner

lab = trainables.lab


@pytest.fixture
def client(shared_client):
    return shared_client


def threads_of_trials():
    return [thread for thread in threading.enumerate() if " of trial " in thread.name]


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (lambda config: 2, {"loss": 2}),
        (lambda config, scale=2: np.float32(scale), {"loss": 2}),
        (lambda config, trial: {"loss": 2, "id": trial.id}, {"loss": 2, "id": 1}),
        (partial(lambda config, trial, x: np.array(x), x=2), {"loss": 2}),
    ],
)
def test_a_function_that_only_returns_is_one_finished_step(client, function, result):
    runner = TrialRunner(
        function, metric="loss", search=[{}, {}], policy=ASHA(), best_of="finished"
    )
    runner.run()
    assert runner.trials[1].results == [result] and runner.best.id == 0


def test_reports_are_steps_until_a_return_or_a_stop(client, lab):
    search = [{"seed": 0, "steps": 2}, {"seed": 1}]
    runner = TrialRunner(walking, metric="loss", max_steps=4, search=search, best_of="finished")
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(0, 2), walk(1, 4)]
    assert (lab.count("step"), lab.count("left")) == (6, 2)
    assert runner.best.checkpoint[1] == 2 and not threads_of_trials()


def test_a_return_after_reports_is_the_last_result(client):
    def objective(config, trial):
        before = trial.checkpoint
        with ThreadPoolExecutor() as pool:
            pool.submit(trial.report, 3, checkpoint="model").result()
        return 1 if (before, trial.checkpoint) == (None, "model") else 2

    runner = TrialRunner(objective, metric="loss", search=[{}])
    runner.run()
    assert (runner.best.results, runner.best.checkpoint) == ([{"loss": 3}, {"loss": 1}], "model")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda config: None, "not NoneType"),
        (lambda config, trial: trial.report("low"), "report() takes a dict"),
        (lambda config, trial: trial.report(1, checkpoint=threading.Lock()), "the checkpoint"),
        (lambda config: exit(3), "SystemExit"),
        (lambda config: signal.signal(signal.SIGALRM, print), "Write it as a Trainable"),
    ],
)
def test_a_misuse_fails_its_trial_by_name(client, function, message):
    runner = TrialRunner(function, metric="loss", search=[{}])
    runner.run()
    assert message in str(runner.trials[0].error)


def test_a_stop_gets_past_except_exception_and_an_error_on_the_way_out_is_logged(client, caplog):
    def stubborn(config, trial):
        try:
            while True:
                try:
                    trial.report(1)
                except Exception:
                    continue
        finally:
            raise OSError("cannot close")

    runner = TrialRunner(stubborn, metric="loss", max_steps=2, search=[{}])
    runner.run()
    assert summary(runner) == [("TERMINATED", {}, [{"loss": 1}] * 2, 0)]
    assert "stubborn raised OSError: cannot close" in notices(caplog)[0]


def test_a_pause_and_a_failure_go_on_from_the_latest_checkpoint(client, lab):
    gate = lab.gates["step", 0, 3]
    lab.faults["step", 0, 6].append(OSError("flaky"))
    runner = TrialRunner(walking, metric="loss", max_steps=6, max_failures=1)
    trial = runner.add_trial({"seed": 0, "every": 2})
    step_to(runner, trial, gate, results=2)
    runner.pause_trial(trial)
    gate.open()
    until(lambda: is_free(client))
    assert (trial.results, lab.count("left")) == (walk(0, 3), 1)
    runner.start_trial(trial)
    runner.run()
    assert (trial.results, trial.failures) == (walk(0, 6), 1)
    assert [lab.count("step", 0, n) for n in range(1, 7)] == [1, 1, 2, 1, 2, 2]


@pytest.mark.parametrize("every", [1, 99])
def test_a_policy_s_pauses_end_even_without_checkpoints(client, lab, every):
    search = [{"seed": 0, "start": start, "every": every} for start in range(4)]
    runner = TrialRunner(
        walking, metric="loss", max_steps=4, search=search, policy=SuccessiveHalving(1, 2)
    )
    runner.run()
    assert [t.results for t in runner.trials] == [walk(0, k, n) for n, k in enumerate([4, 2, 1, 1])]


def test_an_abandoned_function_ends_at_its_next_report(client, lab):
    gate = lab.gates["step", 0, 2]
    with TrialRunner(walking, metric="loss", search=seeds(1)) as runner:
        step_until(runner, lambda: runner.best)
        gate.wait()
    gate.open()
    until(lambda: lab.count("left") and not threads_of_trials() and is_free(client))
    assert lab.count("step") == 2


def test_a_function_s_wait_can_be_seen_and_ends_with_its_trial(client, lab):
    def waits_for_ever(config, trial):
        trial.report(1)
        trainables.current.gang = trial.gang
        with MultiLock(["taken"]):
            pass

    lock = MultiLock(["taken"])
    lock.acquire()
    runner = TrialRunner(waits_for_ever, metric="loss", search=[{}])
    step_until(runner, lambda: runner.best)
    until(lambda: status(client).waiters)
    assert "in waits_for_ever" in lab.gang.stacks()[0]
    runner.close()
    until(lambda: not threads_of_trials())
    lock.release()


def test_a_function_s_work_runs_on_its_gang(client):
    def objective(config, trial):
        tasks = [get_client().submit(lambda: get_worker().address, pure=False) for _ in range(8)]
        assert {task.result() for task in tasks} <= set(trial.gang.workers)
        trial.report(sum(trial.gang.run(lambda rank: rank.index + 1)))

    runner = TrialRunner(objective, metric="total", search=[{}] * 3, workers_per_trial=2)
    runner.run()
    assert [(trial.score, trial.error) for trial in runner.trials] == [(3, None)] * 3


class Quadratic(Trainable):
    """The toy problem of Jaderberg et al. (2017). It climbs a surrogate that ``h`` weights."""

    def setup(self, config):
        self.theta = np.array([0.9, 0.9])

    reset = setup

    def step(self):
        self.theta = (
            self.theta - 0.2 * np.array([self.config["h0"], self.config["h1"]]) * self.theta
        )
        return {"q": 1.2 - float(self.theta @ self.theta)}

    def save(self):
        return self.theta

    def load(self, state):
        self.theta = state


def quadratic(config, trial):
    model = Quadratic()
    model.config, model.theta = config, np.array([0.9, 0.9])
    if trial.checkpoint is not None:
        model.load(trial.checkpoint)
    while True:
        trial.report(model.step(), checkpoint=model.save())


PAIR = {"metric": "q", "mode": "max", "search": [{"h0": 1, "h1": 0}, {"h0": 0, "h1": 1}]}


@pytest.mark.parametrize(
    ("trainable", "mutation"),
    [
        (Quadratic, (0.0, 1.0)),
        (quadratic, (0.0, 1.0)),
        (Quadratic, [0, 0.5, 1]),
        (Quadratic, random.Random(0).random),
        (Quadratic, lambda old: min(1, old + 0.2)),
    ],
)
def test_pbt_reaches_the_optimum_that_its_two_configurations_miss(client, trainable, mutation):
    fixed = TrialRunner(trainable, max_steps=80, **PAIR)
    policy = PBT(4, {"h0": mutation, "h1": mutation}, seed=0)
    evolved = TrialRunner(trainable, max_steps=80, policy=policy, **PAIR)
    fixed.run()
    evolved.run()
    assert fixed.best.score == pytest.approx(0.39)
    assert evolved.best.score == pytest.approx(1.2, abs=0.01)
    assert np.abs(evolved.best.checkpoint).max() < 0.1


def test_pbt_s_lineage_explains_each_result_and_survives_a_restore(client, tmp_path):
    policy = PBT(2, {"h0": (0.0, 1.0)}, seed=1)
    search = [{"h0": n / 8, "h1": 1 - n / 7} for n in range(8)]
    options = {**PAIR, "search": search, "max_steps": 8}
    whole = TrialRunner(Quadratic, policy=policy, **options)
    whole.run()
    with TrialRunner(Quadratic, policy=policy, path=tmp_path, **options) as first:
        step_until(first, lambda: any(len(trial.results) == 5 for trial in first.trials))
    runner = TrialRunner.restore(tmp_path, Quadratic, policy=pickle.loads(pickle.dumps(policy)))
    runner.run()
    assert summary(runner) == summary(whole)
    assert [t.lineage for t in runner.trials] == [t.lineage for t in whole.trials]
    assert sorted(e.step for t in runner.trials for e in t.lineage) == [2, 2, 4, 4, 6, 6]

    def theta(trial, step):
        if step == 0:
            return np.array([0.9, 0.9])
        parents = [runner.trials[e.parent] for e in trial.lineage if e.step == step - 1]
        config = trial.results[step - 1]["config"]
        weights = np.array([config["h0"], config["h1"]])
        return theta([*parents, trial][0], step - 1) * (1 - 0.2 * weights)

    for trial in runner.trials:
        assert trial.score == pytest.approx(1.2 - theta(trial, 8) @ theta(trial, 8))


def worsening(config, trial):
    step = trial.checkpoint or 0
    while True:
        step += 1
        trial.report(config["start"] + step, checkpoint=step)


def test_an_heir_is_not_the_best_by_a_result_of_its_old_configuration(client):
    search = [{"start": 0}, {"start": 0.5}]
    options = {"policy": PBT(1, {"start": [9]}), "max_concurrent": 1}
    with TrialRunner(worsening, metric="loss", search=search, **options) as runner:
        step_until(runner, lambda: runner.trials and len(runner.trials[0].results) == 2)
    parent, heir = runner.trials
    assert (parent.score, heir.score, heir.config) == (2, 1.5, {"start": 9})
    assert runner.best is parent


def test_a_trial_that_starts_afresh_has_no_lineage(client, tmp_path):
    search = [{"start": 0}, {"start": 0.5}]
    options = {"policy": PBT(1, {"start": [9]}), "max_steps": 2, "path": tmp_path}
    runner = TrialRunner(worsening, metric="loss", search=search, **options)
    runner.run()
    assert runner.trials[1].lineage and runner.trials[1].checkpoint is None
    runner = TrialRunner.restore(tmp_path, worsening, max_steps=3)
    runner.run()
    with TrialRunner.restore(tmp_path, worsening) as again:
        assert runner.trials[1].lineage == again.trials[1].lineage == ()


def test_pbt_names_what_it_lacks(client):
    with pytest.raises(ValueError, match="mutations names 'lr'"):
        TrialRunner(Quadratic, policy=PBT(1, {"lr": [1]}), **PAIR).run()
    with pytest.raises(TypeError, match="has given none"):
        TrialRunner(lambda config, trial: trial.report(1), policy=PBT(1, {}), **PAIR).run()
