"""Two jobs, submitted as tasks, that each need both of two one-thread workers."""

from contextlib import nullcontext

import pytest
from clusters import PATIENCE, addresses, until
from distributed import Event, get_client, secede

from dask_gang import MultiLock, reserve, status


def rank(job, index):
    """Like a rank of an allreduce, it cannot finish before its peer has started."""
    Event(f"{job}-{index}").set()
    return Event(f"{job}-{1 - index}").wait(timeout=PATIENCE)


def drive(job, workers, guard):
    """Start one rank, let the other job do so if it can, and only then start the second."""
    client = get_client()
    Event(f"driver-{job}").set()
    Event(f"driver-{1 - job}").wait()
    with guard(workers):
        first = client.submit(rank, job, job, workers=[workers[job]])
        Event("second ranks").wait()
        second = client.submit(rank, job, 1 - job, workers=[workers[1 - job]])
        return client.gather([first, second])


def start(client, guard):
    workers = addresses(client)
    return [client.submit(drive, job, workers, guard, workers=[workers[job]]) for job in (0, 1)]


def test_deadlocks_without_the_plugin(process_client):
    jobs = start(process_client, lambda workers: nullcontext(secede()))
    assert Event("0-0").wait() and Event("1-1").wait()
    Event("second ranks").set()

    def queued_behind_a_rank(dask_worker):
        return len(dask_worker.state.executing) == len(dask_worker.state.ready) == 1

    until(lambda: all(process_client.run(queued_behind_a_rank).values()))
    assert not Event("0-1").is_set() and not Event("1-0").is_set()
    assert not any(job.done() for job in jobs)
    Event("0-1").set()  # Untie them, so that the cluster can close.
    Event("1-0").set()
    process_client.gather(jobs)


@pytest.mark.parametrize("guard", [MultiLock, lambda workers: reserve(workers=workers)])
def test_both_finish_with_it(process_client, guard):
    jobs = start(process_client, guard)
    until(lambda: status().waiters and (Event("0-0").is_set() or Event("1-1").is_set()))
    Event("second ranks").set()
    assert process_client.gather(jobs) == [[True, True]] * 2
