"""Dask's validation is on in the tests' clusters, and what it finds fails a test."""

import pytest
from clusters import start_cluster, until
from distributed import Client, get_worker


@pytest.mark.parametrize("processes", [False, True])
def test_it_is_on(processes):
    with start_cluster(1, processes=processes) as cluster, Client(cluster) as client:
        assert cluster.scheduler.validate
        assert list(client.run(lambda dask_worker: dask_worker.state.validate).values()) == [True]


def test_a_failed_check_in_a_transition_is_reported(validation):
    with start_cluster(1) as cluster, Client(cluster) as client:
        future = client.submit(int, workers=["absent"])
        until(lambda: cluster.scheduler.unrunnable)
        task = cluster.scheduler.tasks[future.key]
        task.who_has = set(cluster.scheduler.workers.values())
        future.release()
        until(lambda: validation)
        assert "AssertionError" in validation[0]
    validation.clear()


def test_a_state_that_is_invalid_at_the_end_is_reported(validation):
    with start_cluster(1) as cluster:
        cluster.scheduler.running.clear()
    assert "validate_state" in validation[0]
    validation.clear()


@pytest.mark.parametrize("processes", [False, True])
def test_an_invalid_state_of_a_worker_is_reported(validation, processes):
    def damage():
        worker = get_worker()
        task = worker.state.tasks[worker.get_current_task()]
        task.waiting_for_data.add(task)

    with start_cluster(1, processes=processes) as cluster, Client(cluster) as client:
        future = client.submit(damage)
        until(lambda: cluster.scheduler.get_events("invalid-worker-task-state"))
        future.cancel()
    assert any(report.startswith("invalid-worker-task-state") for report in validation)
    assert processes or any("InvalidTaskState" in report for report in validation)
    validation.clear()
