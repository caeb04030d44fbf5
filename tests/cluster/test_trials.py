"""The runner: states, pauses, stops, failures and callers of every kind."""

import asyncio
import gc
import math
import re
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
import trainables
from clusters import (
    PATIENCE,
    addresses,
    start_cluster,
    until,
    until_async,
    with_async_client,
)
from distributed import Client
from trainables import (
    Bare,
    Located,
    Mortal,
    Scripted,
    Walk,
    is_free,
    notices,
    seeds,
    step_to,
    step_until,
    walk,
)

import dask_gang
from dask_gang import GangError, WorkerLostError, reserve
from dask_gang.trials import Decision, TrialRunner, _engine

lab = trainables.lab


@pytest.fixture
def client(shared_client):
    return shared_client


@pytest.fixture
def patient(monkeypatch):
    """Gives steps under way the time that they need on a loaded machine."""
    monkeypatch.setattr(_engine, "_SHORT_WAIT", PATIENCE)


def test_runs_added_and_searched_trials(client, lab):
    runner = TrialRunner(Walk, metric="loss", max_steps=3, search=seeds(9), num_trials=6)
    added = runner.add_trial({"seed": 100, "start": -5})
    assert (added.status, added.results, added.error) == ("PENDING", [], None)
    runner.run()
    assert [t.status for t in runner.trials] == ["TERMINATED"] * 7
    assert [t.results for t in runner.trials[1:]] == [walk(seed, 3) for seed in range(6)]
    assert runner.best is added
    assert runner.finished and is_free(client)
    assert lab.count("cleanup") == lab.count("setup")
    runner.step()  # With nothing to wait for, it returns.
    later = runner.add_trial({"seed": 7})
    runner.run()
    assert later.results == walk(7, 3)


def test_done_ends_a_trial_and_mode_picks_the_best(client):
    runner = TrialRunner(Scripted, metric="acc", mode="max")
    low = runner.add_trial({"results": [{"acc": 9}, {"acc": 1, "done": True}, {"acc": 99}]})
    high = runner.add_trial({"results": [{"acc": 2, "done": True}]})
    assert runner.best is None
    runner.run()
    assert (len(low.results), low.score, runner.best) == (2, 1, high)


def test_a_configuration_is_copied(client):
    runner = TrialRunner(Scripted, metric="loss", max_steps=1)
    config = {"results": [{"loss": 1}]}
    trial = runner.add_trial(config)
    config["results"][0]["loss"] = 2
    runner.run()
    assert trial.score == 1


def test_missing_and_nan_metrics_are_named_and_never_win(client, caplog):
    results = [{"los": 0}, {"loss": math.nan}, {"loss": "0"}, {"loss": 5}, {"los": 0}]
    runner = TrialRunner(
        Scripted, metric="loss", max_steps=1, search=[{"results": [r]} for r in results]
    )
    runner.run()
    assert runner.best is runner.trials[3]
    missing, nan, text = sorted(notices(caplog), key=lambda n: ("missing" not in n, n))
    assert "'loss' is missing" in missing and "it has los" in missing
    assert "'loss' is NaN in the result of trial 1, step 1" in nan
    assert "not a number" in text


def test_start_trial_starts_now_or_schedules(client, lab):
    runner = TrialRunner(Walk, metric="loss", max_steps=2, workers_per_trial=4)
    first, pending, urgent = (runner.add_trial(config) for config in seeds(3))
    runner.start_trial(first)
    runner.start_trial(urgent)
    assert (first.status, pending.status, urgent.status) == ("RUNNING", "PENDING", "SCHEDULED")
    runner.run()
    assert [point[1] for point in lab.visits if point[0] == "step"] == [0, 0, 2, 2, 1, 1]


def test_one_step_starts_all_that_fit_of_a_list(client, lab):
    with TrialRunner(Walk, metric="loss", search=seeds(30), max_resource_requests=6) as runner:
        runner.step()
        assert [trial.status for trial in runner.trials].count("PENDING") == 6
        until(lambda: len(dask_gang.status(client).holders) == 4)  # With no further step.


@pytest.mark.parametrize("leave", ["pause_trial", "stop_trial"])
@pytest.mark.parametrize("workers", [4, 1])
def test_start_trial_takes_the_workers_that_are_coming_free(
    client, lab, patient, threads, leave, workers
):
    gate = lab.gates["step", 0, 2]
    with TrialRunner(Walk, metric="loss", workers_per_trial=4, client=client) as runner:
        first = runner.add_trial({"seed": 0})
        runner.start_trial(first)
        step_to(runner, first, gate, results=1)
        getattr(runner, leave)(first)
        second = runner.add_trial({"seed": 1}, workers=workers)
        starting = threads.submit(runner.start_trial, second)
        until(lambda: dask_gang.status(client).waiters)
        gate.open()
        starting.result()
        assert second.status == "RUNNING"


def test_start_trial_does_not_wait_for_a_long_step(client, lab, monkeypatch):
    monkeypatch.setattr(_engine, "_SHORT_WAIT", 0.01)
    gate = lab.gates["step", 0, 2]
    runner = TrialRunner(Walk, metric="loss", max_steps=3, workers_per_trial=4)
    first, second = (runner.add_trial(config) for config in seeds(2))
    step_to(runner, first, gate, results=1)
    runner.pause_trial(first)
    runner.start_trial(second)
    assert second.status == "SCHEDULED"
    gate.open()
    runner.run()
    assert (first.results, second.results) == (walk(0, 2), walk(1, 3))


def test_a_scheduled_trial_goes_before_pending_ones_that_would_fit(client, lab):
    runner = TrialRunner(Walk, metric="loss", max_steps=2)
    first, pending = (runner.add_trial(config) for config in seeds(2))
    large = runner.add_trial({"seed": 2}, workers=4)
    runner.start_trial(first)
    runner.start_trial(large)
    step_until(runner, lambda: large.status == "RUNNING")
    assert (first.status, pending.status) == ("TERMINATED", "PENDING")
    runner.run()


def test_illegal_calls_name_the_trial_and_its_state(client, lab):
    runner = TrialRunner(Walk, metric="loss")
    trial = runner.add_trial({"seed": 0})

    def refused(call, state):
        with pytest.raises(ValueError, match=f"trial 0: it is {state}"):
            call(trial)
        assert trial.status == state

    refused(runner.pause_trial, "PENDING")
    runner.start_trial(trial)
    refused(runner.start_trial, "RUNNING")
    runner.pause_trial(trial)
    refused(runner.pause_trial, "PAUSED")
    runner.stop_trial(trial)
    for call in (runner.start_trial, runner.pause_trial, runner.stop_trial):
        refused(call, "TERMINATED")
    with pytest.raises(ValueError, match="another runner's"):
        TrialRunner(Walk, metric="loss").start_trial(trial)
    with pytest.raises(TypeError, match="one of runner"):
        runner.stop_trial(0)
    runner.run()
    assert is_free(client)


def test_a_pause_during_a_step_keeps_it_and_resumes_on_another_worker(client, lab):
    gate = lab.gates["step", 0, 3]
    runner = TrialRunner(Located, metric="loss", max_steps=6)
    trial = runner.add_trial({"seed": 0})
    step_to(runner, trial, gate, results=2)
    runner.pause_trial(trial)
    assert (trial.status, len(trial.results)) == ("PAUSED", 2)
    gate.open()
    until(lambda: is_free(client))  # Without any further step.
    runner.run()
    assert (trial.status, len(trial.results)) == ("PAUSED", 3)
    blocker = reserve(workers=[trial.results[0]["worker"]]).acquire()
    runner.start_trial(trial)
    runner.run()
    blocker.release()
    assert [r["loss"] for r in trial.results] == [r["loss"] for r in walk(0, 6)]
    assert trial.results[0]["worker"] != trial.results[-1]["worker"]
    assert lab.count("step") == 6


@pytest.mark.parametrize("point", [("setup", 0), ("step", 0, 1)])
def test_resuming_before_the_pause_is_through(client, lab, point):
    gate = lab.gates[point]
    runner = TrialRunner(Walk, metric="loss", max_steps=3)
    trial = runner.add_trial({"seed": 0})
    runner.start_trial(trial)
    if point[0] == "step":
        runner.step()
    gate.wait()
    runner.pause_trial(trial)
    runner.start_trial(trial)
    assert trial.status == "RUNNING"
    gate.open()
    runner.run()
    assert (trial.results, lab.count("step"), lab.count("setup")) == (walk(0, 3), 3, 1)


def test_a_trial_paused_in_its_last_step_ends_when_it_is_resumed(client, lab):
    gate = lab.gates["step", 0, 2]
    runner = TrialRunner(Walk, metric="loss", max_steps=2)
    trial = runner.add_trial({"seed": 0})
    step_to(runner, trial, gate, results=1)
    runner.pause_trial(trial)
    gate.open()
    runner.run()
    assert trial.status == "PAUSED"
    runner.start_trial(trial)
    assert (trial.status, trial.results) == ("TERMINATED", walk(0, 2))


def test_pausing_needs_save(client, lab):
    runner = TrialRunner(Bare, metric="loss", max_steps=2)
    trial = runner.add_trial({"seed": 0})
    runner.start_trial(trial)
    with pytest.raises(TypeError, match=r"pause trial 0.*Bare .*save\(\)"):
        runner.pause_trial(trial)
    runner.run()
    assert trial.results == walk(0, 2)


def test_a_result_after_a_stop_is_dropped_and_the_actor_is_reused(client, lab):
    gate = lab.gates["step", 0, 2]
    runner = TrialRunner(Walk, metric="loss", max_steps=3, workers_per_trial=4)
    stopped, following = (runner.add_trial(config) for config in seeds(2))
    step_to(runner, stopped, gate, results=1)
    runner.stop_trial(stopped)
    assert stopped.status == "TERMINATED"
    gate.open()
    runner.run()
    assert (stopped.results, following.results) == (walk(0, 1), walk(1, 3))
    assert lab.count("setup") == 1


def test_a_stopped_step_that_hangs_does_not_hold_up_the_run(fresh_client, lab):
    gate = lab.gates["step", 0, 2]
    runner = TrialRunner(Walk, metric="loss", max_steps=3, search=seeds(3))
    step_until(runner, lambda: runner.trials)
    step_to(runner, runner.trials[0], gate, results=1)
    with dask.config.set({"gang.drain.grace": "10ms"}):
        runner.stop_trial(runner.trials[0])
    runner.run()
    assert [len(trial.results) for trial in runner.trials] == [1, 3, 3]
    gate.open()
    until(lambda: is_free(fresh_client))


def test_an_exception_touches_one_trial(client, lab, caplog):
    lab.faults["step", 1, 2].append(ZeroDivisionError("boom"))
    lab.faults["setup", 9].append(KeyError("data"))
    runner = TrialRunner(Walk, metric="loss", max_steps=3, search=seeds(6))
    unborn = runner.add_trial({"seed": 9})
    runner.run()
    failed = runner.trials[2]
    assert [t.id for t in runner.trials if t.status == "ERROR"] == [unborn.id, failed.id]
    assert isinstance(failed.error, ZeroDivisionError) and isinstance(unborn.error, KeyError)
    assert failed.error.__traceback__ is not None
    assert failed.results == walk(1, 1) and runner.best is not failed
    assert "Trial 2 failed: ZeroDivisionError: boom" in notices(caplog)
    assert lab.count("cleanup") == lab.count("setup") and is_free(client)


def test_a_step_must_return_a_dict(client):
    runner = TrialRunner(Scripted, metric="loss", search=[{"results": [0.5]}])
    runner.run()
    assert re.search(r"Scripted\.step\(\).* dict.* float", str(runner.trials[0].error))


@pytest.mark.parametrize(("faults", "status"), [(2, "TERMINATED"), (3, "ERROR")])
def test_restarts_from_the_last_checkpoint(client, lab, faults, status):
    lab.faults["step", 0, 6] = [OSError("flaky")] * faults
    runner = TrialRunner(Walk, metric="loss", max_steps=7, checkpoint_every=3, max_failures=2)
    trial = runner.add_trial({"seed": 0})
    runner.run()
    assert (trial.status, trial.failures) == (status, faults)
    assert trial.results == walk(0, 7 if status == "TERMINATED" else 5)
    assert (lab.count("step", 0, 3), lab.count("step", 0, 4)) == (1, 3)
    assert (trial.error is None) == (status == "TERMINATED")


def test_a_failed_save_leaves_a_paused_trial_paused(client, lab):
    gate = lab.gates["step", 0, 2]
    lab.faults["save", 0, 2].append(OSError("no"))
    runner = TrialRunner(Walk, metric="loss", max_steps=4, max_failures=1)
    trial = runner.add_trial({"seed": 0})
    step_to(runner, trial, gate, results=1)
    runner.pause_trial(trial)
    gate.open()
    runner.run()
    assert (trial.status, trial.failures) == ("PAUSED", 1)
    runner.start_trial(trial)
    runner.run()
    assert trial.results == walk(0, 4)


@pytest.mark.filterwarnings("ignore:.*It waits for workers to join")
def test_a_killed_worker_touches_one_trial(process_client, tmp_path):
    for max_failures in (1, 0):
        runner = TrialRunner(
            Mortal, metric="loss", max_steps=6, checkpoint_every=2, max_failures=max_failures
        )
        mark = str(tmp_path / str(max_failures))
        victim = runner.add_trial({"seed": 0, "die_at": 4, "mark": mark})
        others = [runner.add_trial({"seed": seed}) for seed in (1, 2, 3)]
        runner.run()
        assert [(t.results, t.failures) for t in others] == [(walk(s, 6), 0) for s in (1, 2, 3)]
        assert victim.results == walk(0, 6 if max_failures else 3)
    assert isinstance(victim.error, WorkerLostError)


def test_losing_another_member_restarts_the_trial(fresh_client, lab):
    gate = lab.gates["step", 0, 3]
    runner = TrialRunner(
        Located, metric="loss", max_steps=4, workers_per_trial=2, max_failures=1, checkpoint_every=1
    )
    trial = runner.add_trial({"seed": 0})
    step_until(runner, lambda: len(trial.results) == 2)
    runner.step()  # The save.
    gate.wait()
    lost = trial.results[0]["gang"][1]
    fresh_client.sync(fresh_client.scheduler.unregister, address=lost, stimulus_id="evict")
    step_until(runner, lambda: trial.failures)
    gate.open()
    runner.run()
    assert [r["loss"] for r in trial.results] == [r["loss"] for r in walk(0, 4)]
    assert lost not in trial.results[-1]["gang"]


@pytest.mark.parametrize("closing", ["client", "scheduler"])
def test_losing_the_cluster_raises_and_fails_no_trial(lab, closing):
    gate = lab.gates["step", 0, 2]
    with (
        start_cluster(1) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as threads,
    ):
        runner = TrialRunner(Walk, metric="loss", search=seeds(2), client=client)
        running = threads.submit(runner.run)
        gate.wait()
        if closing == "client":
            client.close()
        else:
            client.unregister_scheduler_plugin("dask-gang")
        with pytest.raises(GangError, match=r"closed|unregistered"):
            running.result()
        gate.open()
        assert [(t.status, t.failures) for t in runner.trials] == [("SCHEDULED", 0), ("PENDING", 0)]


def test_an_error_of_the_search_or_policy_gives_everything_back(client, lab):
    def search():
        yield {"seed": 0}
        raise OSError("the list is gone")

    class Fussy:
        answers = iter([])

        def on_result(self, trial, result):
            return next(self.answers, Decision.CONTINUE)

    gate = lab.gates["step", 0, 3]  # So that the trial cannot end before the search fails.
    runner = TrialRunner(Walk, metric="loss", max_steps=3, search=search(), policy=Fussy())
    with pytest.raises(OSError, match="the list is gone"):
        runner.run()
    gate.open()
    Fussy.answers = iter([Decision.CONTINUE, "stop"])
    with pytest.raises(TypeError, match=r"Fussy.on_result\(\) must answer Decision"):
        runner.run()
    until(lambda: is_free(client))
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(0, 3)]


def test_a_search_that_answers_at_once_is_not_missed(client, lab, monkeypatch):
    class Prompt(ThreadPoolExecutor):
        def submit(self, *args):
            call = super().submit(*args)
            call.exception()
            return call

    monkeypatch.setattr("dask_gang.trials._search.ThreadPoolExecutor", Prompt)
    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=iter(seeds(2)))
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(0, 1), walk(1, 1)]


def test_a_search_may_use_the_client(client, lab):
    search = ({"seed": client.submit(abs, -seed).result()} for seed in range(3))
    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=search)
    runner.run()
    assert [trial.config for trial in runner.trials] == seeds(3)


def test_other_threads_may_add_and_stop_during_a_run(client, lab):
    gate = lab.gates["step", 0, 1]
    runner = TrialRunner(Walk, metric="loss", max_steps=2, client=client)
    first = runner.add_trial({"seed": 0})
    with ThreadPoolExecutor() as threads:
        running = threads.submit(runner.run)
        gate.wait()
        second = runner.add_trial({"seed": 1})
        until(lambda: second.status == "TERMINATED")
        runner.stop_trial(first)
        gate.open()
        running.result()
    assert (first.results, second.results) == ([], walk(1, 2))


def test_closing_or_dropping_a_runner_gives_its_workers_back(client, lab, patient):
    with TrialRunner(Walk, metric="loss", search=seeds(9)) as runner:
        step_until(runner, lambda: lab.count("setup") == 4)
    assert is_free(client) and lab.count("cleanup") == 4
    assert {trial.status for trial in runner.trials} == {"SCHEDULED", "PENDING"}
    runner.step()
    assert not is_free(client)
    del runner
    until(lambda: (gc.collect(), is_free(client))[1])


@with_async_client(2)
async def test_asynchronous_client(client):
    async with TrialRunner(Walk, metric="loss", max_steps=50, search=seeds(2)) as runner:
        trial = runner.add_trial({"seed": 5})
        await runner.start_trial(trial)
        while len(trial.results) < 2:
            await runner.step()
        await runner.pause_trial(trial)
        await runner.run()
        assert [t.status for t in runner.trials] == ["PAUSED", "TERMINATED", "TERMINATED"]
        await runner.start_trial(trial)
        await runner.run()
    assert trial.results == walk(5, 50)


@with_async_client(1)
async def test_cancelling_a_step_ends_only_the_wait_and_cancelling_a_run_gives_back(client):
    lab = trainables.current = trainables.Lab()
    gate = lab.gates["step", 0, 1]
    runner = TrialRunner(Walk, metric="loss", max_steps=2)
    trial = runner.add_trial({"seed": 0})
    await runner.start_trial(trial)
    await runner.step()
    for call, status in ((runner.step, "RUNNING"), (runner.run, "SCHEDULED")):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(call(), 0.05)
        assert trial.status == status
    gate.open()

    async def free():
        return not (await dask_gang.status(client)).holders

    await until_async(free)
    await runner.run()
    assert trial.results == walk(0, 2)


def tune():
    runner = TrialRunner(Walk, metric="loss", max_steps=2, search=seeds(3), workers_per_trial=2)
    runner.run()
    return [trial.results for trial in runner.trials]


@pytest.mark.slow
@pytest.mark.parametrize("parks", [False, True])
def test_inside_a_task(process_client, parks):
    function = dask_gang.task(tune) if parks else tune
    assert process_client.submit(function).result() == [walk(seed, 2) for seed in range(3)]
    assert is_free(process_client)


def test_inside_a_gang(client, lab):
    with reserve(workers=addresses(client)[:2]) as gang:
        runner = TrialRunner(Located, metric="loss", max_steps=1, search=seeds(8))
        runner.run()
    assert {trial.results[0]["worker"] for trial in runner.trials} <= set(gang.workers)
    assert lab.count("setup") <= 2
