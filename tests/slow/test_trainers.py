"""Unmodified XGBoost and LightGBM inside gangs. Their failures are in test_trainer_faults.py."""

import asyncio
import itertools

import dask.dataframe as dd
import pytest
from clusters import addresses, start_cluster, until
from distributed import Client, Event, wait
from leases import is_empty
from trainers import TRAINERS, dataset, error_of, model, record, recorded, tracker

from dask_gang import GangError, reserve, status, timeline


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(6, processes=True) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client
        until(is_empty)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("form", ["array", "frame", "persisted elsewhere"])
def test_trains_on_every_member_and_no_other(client, tmp_path, trainer, form):
    outsider, *others = addresses(client)
    x, y = dataset()
    if form == "frame":
        x, y = dd.from_dask_array(x, columns=list("abcd")), dd.from_dask_array(y)
    elif form != "array":
        x, y = client.persist([x, y], workers=[outsider])
    with reserve(workers=others[:3]) as gang:
        x2, y2 = gang.distribute(x, y)
        fitted = model(trainer, record(tmp_path / "log")).fit(x2, y2)
    assert {worker for _, worker in recorded(tmp_path / "log")} == set(gang.workers)
    assert error_of(fitted, *dataset()) < 1


@pytest.mark.parametrize("trainer", TRAINERS)
def test_data_from_outside_is_not_trained_on_where_it_lies(client, tmp_path, trainer):
    outsider, *others = addresses(client)
    x, y = client.persist(dataset(), workers=[outsider])
    wait([x, y])
    with reserve(workers=others[:2]) as gang:
        model(trainer, record(tmp_path / "log")).fit(x, y)
    assert {worker for _, worker in recorded(tmp_path / "log")} <= set(gang.workers)


def test_functions_on_six_workers_and_an_early_matrix(client):
    from xgboost import dask as dxgb

    outsider = addresses(client)[0]
    early = dxgb.DaskDMatrix(client, *client.persist(dataset(), workers=[outsider]))
    with reserve() as gang:
        matrix = dxgb.DaskDMatrix(client, *gang.distribute(*dataset()))
        assert set(matrix.worker_map) == set(gang.workers) and len(gang.workers) == 6
        booster = dxgb.train(client, {}, matrix, 3, coll_cfg=tracker())["booster"]
    assert booster.num_boosted_rounds() == 3
    with reserve(workers=[w for w in addresses(client) if w not in early.worker_map][:2]):
        with pytest.raises(GangError, match=r"gang\.distribute"):
            dxgb.train(client, {}, early, 3, coll_cfg=tracker())
        with pytest.raises(GangError, match=r"gang\.distribute"):
            dxgb.predict(client, booster, early).compute()


@pytest.mark.parametrize(("first", "second"), list(itertools.product(TRAINERS, repeat=2)))
def test_two_fits_in_one_block_take_turns(client, threads, tmp_path, first, second):
    started, go = Event(), Event()
    log = tmp_path / "log"

    def held_up():
        started.set()
        go.wait()
        record(log, "first")()

    def fit(estimator):
        with gang.use():
            return estimator.fit(x, y)

    with reserve(2) as gang:
        x, y = gang.distribute(*dataset())
        fits = [threads.submit(fit, model(first, held_up))]
        started.wait()
        fits.append(threads.submit(fit, model(second, record(log, "second"))))
        # The second either waits for its turn, or for the threads that would prepare its data.
        until(lambda: status().waiters or len(client.processing()[gang.workers[0]]) > 1)
        go.set()
        assert all(error_of(fit.result(), x, y) < 1 for fit in fits)
    labels = [label for label, _ in recorded(log)]
    assert labels == ["first"] * 10 + ["second"] * 10


def test_disjoint_gangs_train_at_the_same_time(client, threads):
    def train(trainer, own, other):
        def meet():
            own.set()
            assert other.wait(timeout=120)

        with reserve(2) as gang:
            model(trainer, meet).fit(*gang.distribute(*dataset()))
            return set(gang.workers)

    a, b = Event(), Event()
    fits = [threads.submit(train, "xgboost", a, b), threads.submit(train, "lightgbm", b, a)]
    assert fits[0].result().isdisjoint(fits[1].result())


def test_a_plain_fit_has_a_name_and_an_owner(client):
    status()
    model("xgboost").fit(*dataset())
    span = timeline().spans[-1]
    assert span.name == "XGBoost training" and client.id in span.owner


def test_asynchronous_client(cluster, tmp_path):
    async def main():
        async with Client(cluster.scheduler_address, asynchronous=True) as client:

            async def train(label):
                async with reserve(2) as gang:
                    estimator = model("xgboost", record(tmp_path / "log", label))
                    estimator.client = client
                    await estimator.fit(*await gang.distribute(*dataset()))
                    return {(label, worker) for worker in gang.workers}

            return set().union(*await asyncio.gather(train("a"), train("b")))

    assert asyncio.run(main()) == set(recorded(tmp_path / "log"))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_prediction_from_the_block_after_the_members_are_retired(trainer):
    with start_cluster(3, processes=True) as cluster, Client(cluster) as client:
        with reserve(2) as gang:
            x, y = gang.distribute(*dataset())
            prediction = model(trainer).fit(x, y).predict(x)
        client.retire_workers(gang.workers)
        assert len(addresses(client)) == 1
        assert abs(prediction - y).mean().compute() < 1


def test_trainings_submitted_as_tasks_on_two_one_thread_workers(process_client):
    def train(trainer, own, other):
        own.set()
        other.wait()  # Both workers' only threads are now taken by the two drivers.
        with reserve(2) as gang:
            x, y = gang.distribute(*dataset())
            return error_of(model(trainer).fit(x, y), x, y)

    a, b = Event(), Event()
    tasks = [
        process_client.submit(train, trainer, *events, workers=[worker])
        for trainer, events, worker in zip(
            TRAINERS, [(a, b), (b, a)], addresses(process_client), strict=True
        )
    ]
    assert all(error < 1 for error in process_client.gather(tasks))
