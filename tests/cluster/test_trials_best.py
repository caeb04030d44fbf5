"""The best model, the time budget, and restores that extend a search."""

import pickle
import threading
import time

import pytest
import trainables
from clusters import PATIENCE, until
from journals import files, kept, summary
from trainables import Walk, is_free, notices, seeds, step_until, walk, walking

import dask_gang
from dask_gang import GangError
from dask_gang.trials import ASHA, Decision, SuccessiveHalving, Trainable, TrialRunner, _actors

lab = trainables.lab
either_kind = pytest.mark.parametrize("trainable", [Walk, walking])


@pytest.fixture
def client(shared_client):
    return shared_client


@either_kind
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_best_trials_keep_their_last_state(fresh_client, lab, tmp_path, trainable, on_disk):
    options = {"max_steps": 3, "keep_best": 2, "path": tmp_path if on_disk else None}
    runner = TrialRunner(trainable, metric="loss", search=seeds(12), **options)
    runner.run()
    fresh_client.close()
    best = sorted(runner.trials, key=lambda trial: trial.score)[:2]
    if on_disk:
        assert kept(tmp_path) == sorted((trial.id, 3) for trial in best)
        runner = TrialRunner.restore(tmp_path, trainable)
    states = {t.id: t.checkpoint[1:] for t in runner.trials if t.checkpoint is not None}
    assert states == {trial.id: (3, trial.score) for trial in best}
    assert pickle.loads(pickle.dumps(runner.best)).checkpoint[1:] == (3, best[0].score)


def test_only_a_trial_that_gets_a_place_is_saved(client, lab):
    search = [{"seed": 0, "start": start} for start in (5, 9, 1, 7)]
    for keep_best, saves in [(0, 0), (1, 2)]:
        options = {"max_steps": 2, "max_concurrent": 1, "keep_best": keep_best}
        TrialRunner(Walk, metric="loss", search=search, **options).run()
        assert lab.count("save") == saves


@pytest.mark.parametrize("policy", [ASHA, SuccessiveHalving])
@pytest.mark.parametrize(("best_of", "steps"), [("all", 1), ("finished", 9)])
def test_best_of_decides_whether_a_stopped_trial_can_win(client, lab, policy, best_of, steps):
    search = [{"seed": 0, "start": start} for start in (0, 1, 2)]
    options = {"max_steps": 9, "max_concurrent": 1, "best_of": best_of}
    runner = TrialRunner(Walk, metric="loss", policy=policy(), search=search, **options)
    runner.run()
    assert len(runner.best.results) == steps
    assert runner.best.checkpoint[1:] == (steps, runner.best.score)


def test_a_last_save_that_fails_costs_only_the_model(client, lab, caplog):
    lab.faults["save", 0, 3].append(OSError("no room"))
    runner = TrialRunner(Walk, metric="loss", max_steps=3, checkpoint_every=2, search=seeds(1))
    runner.run()
    assert summary(runner) == [("TERMINATED", {"seed": 0}, walk(0, 3), 0)]
    assert runner.best.checkpoint is None  # Not the state of step 2.
    [notice] = notices(caplog)
    assert "trial 0" in notice and "OSError: no room" in notice


def test_a_damaged_or_missing_model_is_named(client, lab, tmp_path, caplog):
    TrialRunner(Walk, metric="loss", max_steps=1, search=seeds(1), path=tmp_path).run()
    (file,) = (tmp_path / "checkpoints").iterdir()
    file.write_bytes(b"junk")
    with TrialRunner.restore(tmp_path, Walk) as runner, pytest.raises(GangError, match="damaged"):
        _ = runner.best.checkpoint
    file.unlink()
    assert TrialRunner.restore(tmp_path, Walk).best.checkpoint is None
    assert "of trial 0 is missing" in notices(caplog)[0]


def test_trial_id_follows_the_trial_and_gives_way_to_a_subclass_s_own(client):
    class Reused(Trainable):
        def reset(self, config):
            return True

        def step(self):
            return {"loss": 0, "id": self.trial_id}

    class Own(Reused):
        def setup(self, config):
            self.trial_id = "mine"

    for trainable, ids in [(Reused, [0, 1, 2]), (Own, ["mine"] * 3)]:
        runner = TrialRunner(
            trainable, metric="loss", max_steps=1, search=[{}] * 3, max_concurrent=1
        )
        runner.run()
        assert [trial.results[0]["id"] for trial in runner.trials] == ids


def test_max_concurrent_and_priority_reach_the_gangs(client, lab, threads):
    gates = [lab.gates["step", seed, 1] for seed in range(2)]
    options = {"max_steps": 1, "max_concurrent": 2, "priority": 3}
    runner = TrialRunner(Walk, metric="loss", search=seeds(6), **options)
    running = threads.submit(runner.run)
    for gate in gates:
        gate.wait()
    status = dask_gang.status(client)
    assert [entry.priority for entry in status.holders] == [3, 3] and not status.waiters
    for gate in gates:
        gate.open()
    running.result()
    assert [trial.results for trial in runner.trials] == [walk(n, 1) for n in range(6)]


@either_kind
def test_the_budget_ends_steps_under_way_and_more_time_resumes_them(
    client, lab, tmp_path, trainable
):
    gates = [lab.gates["step", seed, 3] for seed in range(4)]
    options = {"max_steps": 4, "time_budget": "1h", "path": tmp_path}
    runner = TrialRunner(trainable, metric="loss", search=seeds(6), **options)
    step_until(runner, lambda: sum(len(trial.results) for trial in runner.trials) == 8)
    runner._experiment.spend(3600)
    runner.run()  # It returns although no gate has opened.
    assert runner.finished and {trial.status for trial in runner.trials} == {"TERMINATED"}
    assert [len(trial.results) for trial in runner.trials] == [2, 2, 2, 2, 0, 0]
    assert runner.best.checkpoint[1:] == (2, runner.best.score)
    for gate in gates:
        gate.open()
    until(lambda: is_free(client))
    steps = lab.count("step")
    TrialRunner.restore(tmp_path, trainable, search=seeds(7)).run()
    assert lab.count("step") == steps
    runner = TrialRunner.restore(tmp_path, trainable, search=seeds(7), time_budget="2h")
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(n, 4) for n in range(7)]
    assert lab.count("step", 0, 1) == 1


def test_the_budget_counts_across_restores_but_not_between_them(client, lab, tmp_path):
    def spent():
        with TrialRunner.restore(tmp_path, Walk) as runner:
            return runner._experiment.spent

    began = time.monotonic()
    with TrialRunner(Walk, metric="loss", time_budget=1, search=seeds(1), path=tmp_path) as runner:
        step_until(runner, lambda: runner._experiment.spent > 0.3)
    first = spent()
    assert 0.3 < first < time.monotonic() - began
    runner = TrialRunner.restore(tmp_path, Walk)
    began = time.monotonic()
    runner.run()
    assert 1 <= spent() <= first + time.monotonic() - began


def test_the_budget_ends_a_wait_for_workers(client):
    runner = TrialRunner(Walk, metric="loss", search=seeds(1), workers_per_trial=9, time_budget=0.1)
    runner.run()
    assert summary(runner) == [("TERMINATED", {"seed": 0}, [], 0)]
    until(lambda: is_free(client))


def test_the_budget_ends_a_wait_for_the_search(client):
    released, gave = threading.Event(), threading.Event()

    def late():
        released.wait(PATIENCE)
        gave.set()
        yield {"seed": 0}

    try:
        TrialRunner(Walk, metric="loss", search=late(), time_budget=0.1).run()
        assert not gave.is_set()
    finally:
        released.set()


@either_kind
def test_a_restore_adds_trials_and_steps(client, lab, tmp_path, trainable):
    class StopsTheThird:
        def on_result(self, trial, result):
            return Decision.STOP if trial.id == 2 else Decision.CONTINUE

    search = [{"seed": seed, "start": 10 * seed} for seed in range(9)]
    given = {"policy": StopsTheThird(), "search": search}
    TrialRunner(trainable, metric="loss", max_steps=2, num_trials=3, path=tmp_path, **given).run()
    before = files(tmp_path)
    with pytest.raises(ValueError, match="max_steps"):
        TrialRunner.restore(tmp_path, trainable, max_steps=0, retry_errors=True)
    assert files(tmp_path) == before
    TrialRunner.restore(tmp_path, trainable, num_trials=4, max_steps=5, **given).close()
    runner = TrialRunner.restore(tmp_path, trainable, **given)
    runner.run()
    assert [t.results for t in runner.trials] == [
        walk(n, steps, 10 * n) for n, steps in enumerate([5, 5, 1, 5])
    ]
    # The best one went on from its checkpoint, and the other had none.
    assert (lab.count("step", 0), lab.count("step", 1), kept(tmp_path)) == (5, 7, [(0, 5)])


def test_retry_errors_gives_a_trial_its_retries_anew(client, lab, tmp_path):
    lab.faults["step", 1, 2] += [OSError("flaky")] * 3
    TrialRunner(
        Walk, metric="loss", max_steps=2, max_failures=1, search=seeds(2), path=tmp_path
    ).run()
    runner = TrialRunner.restore(tmp_path, Walk, retry_errors=True)
    runner.run()
    expected = [("TERMINATED", {"seed": n}, walk(n, 2), 3 * n) for n in range(2)]
    assert summary(runner) == summary(TrialRunner.restore(tmp_path, Walk)) == expected
    assert runner.trials[1].error is None and lab.count("step", 0) == 2


class Quick(Trainable):
    """It changes its one list at each step, and fails or ends where its configuration says."""

    def setup(self, config):
        self.seen = []

    reset = setup

    def step(self):
        self.seen.append(len(self.seen) + 1)
        if len(self.seen) == self.config.get("unpicklable"):
            return {"lock": threading.Lock()}
        return {"loss": 1, "seen": self.seen, "done": len(self.seen) == self.config.get("done")}

    def save(self):
        return self.seen

    def load(self, state):
        self.seen = state


def test_quick_steps_share_calls_and_change_no_result(client, monkeypatch):
    calls, step = [], _actors.TrialActor.step
    monkeypatch.setattr(_actors, "_QUICK", 60)
    monkeypatch.setattr(_actors, "_LONGEST_BURST", 60)
    monkeypatch.setattr(_actors.TrialActor, "step", lambda *a: calls.append(a[1]) or step(*a))
    search = [{}, {}, {}, {"done": 2}, {"unpicklable": 3}]
    options = {"max_steps": 10, "checkpoint_every": 6, "max_concurrent": 1}
    runner = TrialRunner(Quick, metric="loss", search=search, **options)
    runner.run()
    assert calls[-4:] == [6, 4, 6, 6]
    for trial, steps in zip(runner.trials, [10, 10, 10, 2, 2], strict=True):
        assert [r["seen"] for r in trial.results] == [[*range(1, n + 2)] for n in range(steps)]
    assert "the result cannot be pickled" in str(runner.trials[4].error)
