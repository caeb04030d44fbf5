"""A job is one thing on the scheduler, over all of its attempts."""

import gc
import os
import signal
import threading
import time
import weakref

import dask
import numpy as np
import pytest
from clusters import other_client, start_cluster, until
from distributed import Client, Event
from leases import is_empty

from dask_gang import (
    GangError,
    Job,
    LeaseLostError,
    WorkerLostError,
    force_release,
    reserve,
    status,
    submit_gang,
    timeline,
)
from dask_gang._channel.bootstrap import PLUGIN_NAME
from dask_gang._gangs.scheduler.runs import RunService
from dask_gang._jobs.scheduler import JobService
from dask_gang._views.scheduler.service import InspectionService


def outcomes(id):
    spans = [span for span in timeline().spans if span.id == id and span.state != "draining"]
    return [(span.outcome, span.error) for span in spans]


def service(client, kind):
    return client.cluster.scheduler.plugins[PLUGIN_NAME].service(kind)


def fail_first(rank):
    if rank.attempt == 0 and rank.index == 1:
        raise ValueError("bad batch")
    rank.barrier()
    rank.report({"attempt": rank.attempt})
    Event("go").wait()
    return rank.attempt


def test_a_job_has_one_entry_and_keeps_its_id(client):
    blocker = reserve().acquire()
    job = submit_gang(fail_first, size=2, retries=1, name="fit")
    assert isinstance(job, Job)
    assert [entry.id for entry in until(lambda: status().waiters)] == [job.id]
    assert (job.state, job.attempts) == ("waiting", [])
    blocker.release()
    until(lambda: job.reports and not status().draining)
    now = status()
    assert [(entry.id, entry.name) for entry in now.holders + now.waiters] == [(job.id, "fit")]
    assert [(run.id, run.attempt) for run in now.runs] == [(job.id, 1)]
    first, second = job.attempts
    assert (job.state, second.end, second.reason) == ("running", None, None)
    assert "rank 1" in first.reason and "ValueError: bad batch" in first.reason
    assert list(now.holders[0].names) == second.workers
    Event("go").set()
    assert job.result() == [1, 1]
    first, second = job.attempts
    assert first.start <= first.end <= second.start <= second.end
    assert (job.state, second.reason) == ("done", None)
    assert outcomes(job.id) == [("retried", first.reason), ("done", None)]
    assert is_empty()


def test_a_job_that_fails_for_good_is_listed_as_failed(client):
    job = submit_gang(lambda rank: 1 / 0, size=1, retries=1)
    assert isinstance(job.exception(), ZeroDivisionError) and job.state == "failed"
    assert [outcome for outcome, _ in outcomes(job.id)] == ["retried", "failed"]
    assert "division by zero" in outcomes(job.id)[1][1] == job.attempts[1].reason
    events = [event for _, event in client.get_events("gang")]
    assert "released" not in [event["action"] for event in events]
    assert [(end["id"], end["outcome"]) for end in events if end["action"] == "job"] == [
        (job.id, "retried"),
        (job.id, "failed"),
    ]


def test_a_job_that_is_refused_at_once_is_among_the_past_gangs(client):
    job = submit_gang(lambda rank: 1, size=9, fail_fast=True)
    error = job.exception()
    history = service(client, InspectionService)._history
    (span,) = client.sync(history.past, None, None, job.id).rows
    assert (span.outcome, span.error) == ("failed", f"InfeasibleError: {error}")


def test_a_rank_that_leaves_its_peers_waiting_costs_a_retry(client):
    def work(rank):
        if rank.attempt or rank.index:
            rank.barrier()
        return rank.attempt

    job = submit_gang(work, size=2, retries=1)
    assert job.result() == [1, 1] and "left peers waiting" in job.attempts[0].reason
    assert "left peers waiting" in str(submit_gang(work, size=2).exception())


def test_a_retry_that_may_not_wait_lets_its_own_rank_stop(client):
    job = submit_gang(lambda rank: 1 / rank.attempt, workers=[0], retries=1, timeout=0)
    assert job.result() == [1]


def test_a_job_whose_ranks_cannot_be_started_ends(client, monkeypatch, logged_errors):
    monkeypatch.setattr(RunService, "start", lambda *args: 1 / 0)
    assert "division by zero" in str(submit_gang(lambda rank: 1, size=1).exception(60))
    until(is_empty)
    until(lambda: logged_errors).clear()


def give_way_once(rank):
    while rank.attempt == 0:
        rank.report({}, checkpoint=1)
        time.sleep(0.01)
    return rank.attempt


def close_worker(client, address):
    (worker,) = [one for one in client.cluster.workers.values() if one.address == address]
    client.sync(worker.close)
    until(lambda: address not in client.nthreads())


def test_a_preempted_job_goes_on_with_the_named_workers_that_are_left(client):
    named = list(client.nthreads())[:2]
    job = submit_gang(give_way_once, size=1, workers=named, preemptible=True)
    (member,) = until(lambda: job.attempts)[0].workers
    close_worker(client, *set(named) - {member})
    reserve(workers=[member], priority=1).acquire().release()
    assert job.result() == [1]


def test_a_preempted_job_that_lacks_a_named_worker_says_so(client):
    def work(rank):
        rank.barrier()
        if rank.index == 0:
            give_way_once(rank)
        Event("go").wait()

    first, second = list(client.nthreads())[:2]
    job = submit_gang(work, min_size=2, workers=[first, second], preemptible=True)
    until(lambda: job.reports)
    # Rank 1 does not stop yet, so the job stays between two attempts.
    urgent = reserve(workers=[first], priority=1).acquire()
    close_worker(client, first)
    Event("go").set()
    with pytest.raises(WorkerLostError, match=first):
        job.result()
    with pytest.raises(WorkerLostError):
        urgent.release()


def test_a_job_that_outlasts_its_gang_retries_in_the_next_one_out(client):
    with reserve():
        with reserve(2):
            job = submit_gang(lambda r: Event("go").wait() and 1 / r.attempt, size=1, retries=1)
            until(lambda: job.attempts)
        Event("go").set()
        assert job.result(60) == [1]


def test_a_job_that_is_cancelled_before_it_is_sent_keeps_no_input(client):
    value, may_go = client.submit(int, key="input"), threading.Event()
    value.result()
    client.loop.add_callback(may_go.wait)
    job = submit_gang(lambda rank, x: x, value, size=1)
    assert job.cancel()
    may_go.set()
    del value
    until(lambda: gc.collect() >= 0 and "input" not in client.cluster.scheduler.tasks)


def test_a_job_that_is_cancelled_while_a_task_has_its_resource_is_forgotten():
    def hold():
        Event("began").set()
        Event("go").wait()

    with (
        dask.config.set({"gang.log-after": None}),
        start_cluster(1, resources={"GPU": 1}) as cluster,
        Client(cluster) as client,
    ):
        task = client.submit(hold, resources={"GPU": 1})
        Event("began").wait()
        job = submit_gang(lambda rank: 1, uses={"GPU": 1})
        until(lambda: any(task.key in entry.reason for entry in status().waiters))
        scheduled = weakref.ref(service(client, JobService).jobs[job.id])
        job.cancel()
        until(is_empty)
        Event("go").set()
        assert "withdrawn" in [event["action"] for _, event in client.get_events("gang")]
        until(lambda: gc.collect() >= 0 and scheduled() is None)


def test_a_cancelled_job(client):
    job = submit_gang(lambda rank: Event("go").wait(), size=1, retries=3)
    until(lambda: job.state == "running")
    assert job.cancel() and job.state == "cancelled"
    (attempt,) = job.attempts
    assert attempt.end >= attempt.start and "cancelled" in attempt.reason
    until(lambda: outcomes(job.id) == [("cancelled", None)])
    Event("go").set()
    until(is_empty)


def test_a_gang_and_its_run_have_the_text_of_their_errors(client):
    with pytest.raises(KeyError), reserve(1, name="fit") as gang:
        with pytest.raises(ZeroDivisionError):
            gang.run(lambda rank: 1 / 0)
        raise KeyError("no such column")
    spans = {span.kind: span for span in timeline().spans if span.state == "held"}
    assert (spans["gang"].outcome, spans["run"].outcome) == ("ended by an error",) * 2
    assert spans["gang"].error == "KeyError: 'no such column'"
    assert "ZeroDivisionError" in spans["run"].error


def test_force_release_ends_a_job_in_any_attempt(client):
    job = submit_gang(fail_first, size=2, retries=5)
    until(lambda: job.reports)
    force_release(job.id)
    assert isinstance(job.exception(), LeaseLostError) and len(job.attempts) == 2
    Event("go").set()
    until(is_empty)


def test_the_scheduler_retries_for_a_frozen_owner_and_ends_the_job_of_a_dead_one(client):
    source = """
        import dask_gang
        def work(rank):
            distributed.Event(f"began-{rank.attempt}").set()
            distributed.Event(f"fail-{rank.attempt}").wait()
            raise ValueError
        job = dask_gang.submit_gang(work, size=1, retries=9)
        print(job.id)
        sys.stdin.read()
    """
    with other_client(client, source) as owner:
        id = owner.stdout.readline().strip()
        assert Event("began-0").wait(60)
        os.kill(owner.pid, signal.SIGSTOP)
        Event("fail-0").set()
        assert Event("began-1").wait(60)
        owner.kill()
    until(lambda: [outcome for outcome, _ in outcomes(id)] == ["retried", "cancelled"])
    Event("fail-1").set()
    until(is_empty)


@pytest.mark.parametrize("outcome", ["cancelled", "failed"])
def test_a_job_between_two_attempts_is_seen_and_can_be_ended(client, outcome):
    def work(rank):
        rank.barrier()
        assert rank.index
        Event("go").wait()

    with dask.config.set({"gang.drain.grace": "1h"}):
        job = submit_gang(work, min_size=1, size=2, retries=1)
        until(lambda: job.attempts and job.attempts[0].end)
    until(lambda: [(e.id, e.state) for e in status().holders] == [(job.id, "draining")])
    assert job.state == "waiting" and "about to start again" in status().holders[0].reason
    if outcome == "cancelled":
        assert job.cancel()
    else:
        force_release(job.id)
        assert isinstance(job.exception(), LeaseLostError) and status().draining
    until(lambda: outcomes(job.id)[0][0] == outcome)
    Event("go").set()
    until(is_empty)
    assert len(job.attempts) == 1


def test_a_retry_holds_no_worker_while_its_inputs_are_computed_again(process_client):
    def load():
        while not Event("may load").is_set():
            time.sleep(0.01)
        return 7

    def work(rank, value):
        if rank.attempt == 0:
            Event("may load").clear()
            os._exit(1)
        return value

    Event("may load").set()
    value = process_client.submit(load, key="loading")
    value.result()
    (holder,) = process_client.who_has(value)["loading"]
    job = submit_gang(work, value, workers=[holder], retries=1, timeout=60)
    until(lambda: job.attempts and any("(loading)" in e.reason for e in status().waiters))
    assert not status().holders
    Event("may load").set()
    assert job.result() == [7]


@pytest.mark.slow
def test_a_retry_whose_input_is_lost_for_good_says_so(process_client):
    worker, _ = process_client.nthreads()
    value = process_client.scatter(7, workers=[worker])
    job = submit_gang(lambda rank, x: os._exit(1), value, workers=[worker], retries=3, timeout=60)
    with pytest.raises(GangError, match=f"{value.key}.*(lost|failed)"):
        job.result()
    assert len(job.attempts) == 1


def test_data_that_is_drawn_anew_while_the_ranks_start_is_refused(client, monkeypatch):
    holder, member = list(client.nthreads())[:2]
    rows = client.submit(lambda: np.random.random(5), workers=[holder], pure=False)
    start = RunService.start

    def lose_and_start(service, *args):
        service.scheduler.transitions({rows.key: "released"}, "lost")
        return start(service, *args)

    monkeypatch.setattr(RunService, "start", lose_and_start)
    job = submit_gang(lambda rank: rank.parts, data=[rows], workers=[member], preemptible=True)
    with pytest.raises(ValueError, match="other rows"):
        job.result()
