"""Trials that share workers, and that give way."""

import dask
import pytest
import trainables
from clusters import add_worker, remove_worker, start_cluster, until
from distributed import Client, get_client
from trainables import Bare, Walk, is_free, seeds, walk, walking

from dask_gang import reserve, status
from dask_gang.trials import TrialRunner

lab = trainables.lab


def test_sixteen_trials_of_one_thread_run_at_once_on_four_workers(lab, threads):
    gates = [lab.gates["step", seed, 1] for seed in range(16)]
    options = {"max_steps": 2, "uses": {"threads": 1}, "account": "research"}
    with start_cluster(4, threads_per_worker=4) as cluster, Client(cluster) as client:
        runner = TrialRunner(Walk, metric="loss", search=seeds(20), **options)
        running = threads.submit(runner.run)
        for gate in gates:
            gate.wait()
        assert [entry.account for entry in status(client).holders] == ["research"] * 16
        for gate in gates:
            gate.open()
        running.result()
    assert [trial.results for trial in runner.trials] == [walk(n, 2) for n in range(20)]


def preempt(client, lab, threads, trainable, *, step_ends, **options):
    """Have a gang of all workers arrive during step 3, and return the trial when it has ended."""
    gate = lab.gates["step", 0, 3]
    runner = TrialRunner(trainable, metric="loss", max_steps=6, preemptible=True, **options)
    trial = runner.add_trial({"seed": 0})
    running = threads.submit(runner.run)
    gate.wait()
    urgent = threads.submit(reserve(4, priority=1).acquire)
    if step_ends:
        until(lambda: runner._engine._executor.runs[trial._state].gang.lease.preempted)
    else:
        until(lambda: trial.status == "SCHEDULED")
    gate.open()
    gang = urgent.result()
    assert trial.status == "SCHEDULED"
    reported = len(trial.results)
    gang.release()
    running.result()
    assert (trial.status, trial.results, trial.failures) == ("TERMINATED", walk(0, 6), 0)
    until(lambda: is_free(client))
    return reported, [lab.count("step", 0, n) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("trainable", "options"), [(Walk, {}), (Walk, {"checkpoint_every": 5}), (walking, {})]
)
def test_a_preempted_trial_gives_way_after_its_step(client, lab, threads, trainable, options):
    assert preempt(client, lab, threads, trainable, step_ends=True, **options) == (3, [1] * 6)


def test_a_function_is_told_when_to_give_a_checkpoint(client, lab, threads):
    def sparing(config, trial):
        for n, result in list(enumerate(walk(0, 6), 1))[trial.checkpoint or 0 :]:
            trainables.current.visit("step", 0, n)
            trial.report(result, checkpoint=n if trial.preempted else None)

    assert preempt(client, lab, threads, sparing, step_ends=True) == (4, [1] * 6)


@pytest.mark.parametrize(("trainable", "repeats"), [(Walk, 1), (walking, 1), (Bare, 2)])
def test_a_step_that_outlasts_the_grace_loses_no_reported_one(lab, threads, trainable, repeats):
    with (
        dask.config.set({"gang.preemption.grace": "50ms"}),
        start_cluster(4) as cluster,
        Client(cluster) as client,
    ):
        outcome = preempt(client, lab, threads, trainable, step_ends=False)
    assert outcome == (2, [repeats, repeats, 2, 1, 1, 1])


def test_a_gang_s_tasks_that_wait_for_tasks_leave_them_their_slots(client):
    def parent(n):
        return get_client().submit(abs, -n).result()

    with reserve(2):
        assert client.gather(client.map(parent, range(6))) == list(range(6))


@pytest.mark.parametrize("named", [[0], [0, 1]])
def test_trials_on_named_workers_outlast_the_loss_of_one(client, lab, threads, named):
    gate = lab.gates["step", 0, 2]
    runner = TrialRunner(Walk, metric="loss", max_steps=3, workers=named, max_failures=1)
    trial = runner.add_trial({"seed": 0})
    running = threads.submit(runner.run)
    gate.wait()
    (address,) = status().holders[0].names
    (lost,) = (n for n in named if client.cluster.workers[n].address == address)
    remove_worker(client, lost)
    if named == [lost]:
        until(lambda: ["worker 0 to come back" in w.reason for w in status().waiters] == [True])
        add_worker(client, lost)
    gate.open()
    running.result()
    assert (trial.status, trial.results, trial.failures) == ("TERMINATED", walk(0, 3), 1)
