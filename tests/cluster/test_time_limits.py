"""Time limits, backfill and borrowing, end to end. Here the time is the feature.

tests/unit/test_time_limit_rules.py has the rules.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import module_client, until
from distributed import Event

from dask_gang import LeaseLostError, TimeLimitError, reserve, status, submit_gang
from dask_gang._leases.scheduler import LeaseService
from dask_gang.trials import TrialRunner, TrialStatus

two = module_client(2)


def save_at_notice(rank):
    while not rank.preempted:
        time.sleep(0.01)
    rank.report({}, checkpoint="last")
    return "went on"


def until_cancelled(rank):
    while not rank.cancelled:
        time.sleep(0.01)


def until_set(rank, name):
    while not (rank.cancelled or Event(name).is_set()):
        rank.report({}, checkpoint=0 if rank.index == 0 else None)
        time.sleep(0.01)


def waiter(name):
    return until(lambda: [entry for entry in status().waiters if entry.name == name])[0]


def test_a_gang_has_notice_and_then_ends(two):
    began = time.monotonic()
    with pytest.raises(TimeLimitError, match=r"'short'.* 0\.5 s") as caught:
        with reserve(1, time_limit="500ms", name="short") as gang:
            gang.run(until_cancelled)
    assert time.monotonic() - began >= 0.5
    assert gang.preempted
    assert isinstance(caught.value, LeaseLostError)
    until(lambda: not status().holders)


def test_a_job_saves_at_the_notice_and_is_not_tried_again(two):
    job = submit_gang(save_at_notice, size=1, time_limit=2, retries=3, preemptible=True)
    with pytest.raises(TimeLimitError):
        job.result()
    assert (job.checkpoint, len(job.attempts), job.state) == ("last", 1, "failed")


def test_a_job_that_outlasts_its_gang_keeps_the_limit(two):
    with reserve(1, time_limit=1):
        job = submit_gang(until_cancelled, size=1)
        until(lambda: job.attempts)
    with pytest.raises(TimeLimitError, match="around it"):
        job.result()


@pytest.mark.filterwarnings("ignore:.*that the same client")
def test_a_short_job_passes_and_the_waiter_is_told_its_start(two):
    with reserve(1, time_limit="1h", name="holder"):
        with ThreadPoolExecutor() as outside:
            wide = outside.submit(submit_gang, id, size=2, name="wide", time_limit="1h").result()
            entry = waiter("wide")
            long = outside.submit(submit_gang, id, size=1, name="long", time_limit="2h").result()
            assert 7000 < waiter("long").expected_start <= 7200
            outside.submit(submit_gang, id, size=1, time_limit="30m").result().result()
        assert (entry.time_limit, long.state) == (3600, "waiting")
        assert 3400 < entry.expected_start <= 3600
        assert "start in 60 min" in entry.reason
        assert "STARTS IN" in status()._repr_html_()
    long.result()
    wide.result()
    assert wide.attempts[0].start < long.attempts[0].start


def test_a_preemptible_job_borrows_and_keeps_its_place(two):
    holder = submit_gang(until_set, "holder", size=1)
    until(lambda: holder.attempts)
    wide = submit_gang(id, size=2, name="wide")
    assert waiter("wide").expected_start is None
    borrower = submit_gang(until_set, "borrower", size=1, preemptible=True)
    until(lambda: borrower.attempts)
    gate = submit_gang(until_set, "gate", size=2, name="gate")
    later = submit_gang(id, size=2, name="later")
    waiter("later")
    Event("holder").set()
    wide.result()
    assert all(fact in borrower.attempts[0].reason for fact in ("'wide'", "borrowed"))
    Event("gate").set()
    Event("borrower").set()
    for job in (borrower, gate, later):
        job.result()
    assert borrower.attempts[1].start < later.attempts[0].start


def pause(config, trial):
    for step in range(trial.checkpoint or 0, config["steps"]):
        time.sleep(0.05)
        trial.report({"loss": step}, checkpoint=step + 1)


def never_saves(config, trial):
    for step in range(config["steps"]):
        time.sleep(0.05)
        trial.report({"loss": step})


@pytest.mark.slow
@pytest.mark.parametrize("function", [pause, never_saves])
def test_each_trial_has_the_whole_limit_which_ends_only_that_trial(two, function):
    options = {"time_limit": 1.5, "max_concurrent": 1, "max_failures": 2, "workers_per_trial": 2}
    with TrialRunner(function, metric="loss", mode="min", **options) as runner:
        trials = [runner.add_trial({"steps": steps}) for steps in (8, 8, 8, 8, 10**6, 2)]
        runner.run()
    endless = trials.pop(4)
    assert [trial.status for trial in trials] == [TrialStatus.TERMINATED] * 5
    assert (endless.status, endless.failures) == (TrialStatus.ERROR, 1)
    assert isinstance(endless.error, TimeLimitError)
    assert endless.checkpoint == (len(endless.results) if function is pause else None)


def test_a_trial_goes_on_from_the_checkpoint_at_its_limit(two, tmp_path):
    with TrialRunner(pause, metric="loss", mode="min", time_limit=0.6, path=tmp_path) as runner:
        trial = runner.add_trial({"steps": 10**6})
        runner.run()
    first = trial.checkpoint
    assert first == len(trial.results)
    with TrialRunner.restore(tmp_path, pause, retry_errors=True) as runner:
        assert runner.trials[0].checkpoint == first
        runner.run()
    assert runner.trials[0].checkpoint > first


def test_a_notice_that_crosses_the_start_of_a_trial_does_not_end_it(two, monkeypatch):
    leases = two.cluster.scheduler.plugins["dask-gang"].service(LeaseService)
    restart = leases.notices.restart_clock

    def after_a_notice(lease):
        leases.notices._run_out(lease, 60)
        restart(lease)

    monkeypatch.setattr(leases.notices, "restart_clock", after_a_notice)
    with TrialRunner(pause, metric="loss", mode="min", time_limit="1h") as runner:
        trial = runner.add_trial({"steps": 2})
        runner.run()
    assert trial.status is TrialStatus.TERMINATED


def test_a_preemptible_trial_borrows_and_keeps_its_place(two):
    holder = submit_gang(until_set, "before trial", size=1)
    until(lambda: holder.attempts)
    wide = submit_gang(until_set, "wide", size=2, name="wide")
    waiter("wide")
    with TrialRunner(pause, metric="loss", mode="min", preemptible=True) as runner:
        trial = runner.add_trial({"steps": 10**6})
        while not trial.results:
            runner.step()
        later = submit_gang(id, size=2, name="later")
        waiter("later")
        Event("before trial").set()
        while trial.status is TrialStatus.RUNNING:
            runner.step()
        with ThreadPoolExecutor() as pool:
            step = pool.submit(runner.step)
            until(lambda: len(status().waiters) == 2 and wide.attempts)
            assert status().waiters[1].name == "later"
            Event("wide").set()
            step.result()
    later.result()
    assert trial.failures == 0
