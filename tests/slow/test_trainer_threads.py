"""Trainings on threads, which do not inherit the block that starts them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import pytest
from clusters import addresses, other_client, start_cluster, until
from distributed import Client, wait
from leases import is_empty
from trainers import TRAINERS, dataset, model, record, recorded, tracker

from dask_gang import reserve, status


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(3, processes=True) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client
        until(is_empty)


FORMS = {
    "as it is": lambda x, y: (x, y),
    "sliced": lambda x, y: (x[10:] * 2, y[10:]),
    "persisted again": lambda x, y: ((x + 1).persist(), y),
    "from a frame": lambda x, y: (dd.from_dask_array(x).to_dask_array(lengths=True), y),
    "as a frame": lambda x, y: (dd.from_dask_array(x, list("abcd")) + 1, dd.from_dask_array(y)),
}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("form", FORMS)
def test_trainings_on_a_gangs_data_take_turns_in_it(client, threads, tmp_path, trainer, form):
    with reserve(2, exclusive=form == "sliced") as gang:
        x, y = FORMS[form](*gang.distribute(*dataset()))
        models = [model(trainer, record(tmp_path / "log", label)) for label in "ab"]
        for fit in [threads.submit(one.fit, x, y) for one in models]:
            fit.result(60)
    labels, workers = zip(*recorded(tmp_path / "log"), strict=True)
    assert set(workers) == set(gang.workers)
    assert len(list(itertools.groupby(labels))) == 2


def test_a_matrix_of_the_block_and_the_data_that_was_reserved(client, threads):
    from xgboost import dask as xgb

    def train(matrix):
        return xgb.train(client, {}, matrix, 2, coll_cfg=tracker())["booster"].num_boosted_rounds()

    wait(data := tuple(client.persist(list(dataset()))))
    with reserve(data=data):
        assert threads.submit(train, xgb.DaskDMatrix(client, *data)).result(60) == 2
        assert threads.submit(lambda: train(xgb.DaskDMatrix(client, *data))).result(60) == 2
    assert train(xgb.DaskDMatrix(client, *data)) == 2


def test_threads_of_a_task_train_in_its_gang(client):
    def search(gang):
        x, y = gang.distribute(*dataset())
        with ThreadPoolExecutor(2) as pool:
            return len(list(pool.map(lambda _: model("xgboost").fit(x, y), range(2))))

    with reserve(2) as gang:
        assert client.submit(search, gang).result(60) == 2


def test_a_training_on_other_data_waits_and_warns(client, threads, recwarn):
    wait(data := client.persist(list(dataset())))
    with reserve(workers=addresses(client)) as gang:
        gang.distribute(*dataset(200))
        fit = threads.submit(model("xgboost").fit, *data)
        until(lambda: any("gang.use()" in str(warning.message) for warning in recwarn))
        assert len(status().waiters) == 1
    fit.result(60)


def test_xgboost_that_is_first_imported_on_the_thread(client):
    source = """
        import concurrent.futures, dask_gang, trainers
        with dask_gang.reserve(2) as gang, concurrent.futures.ThreadPoolExecutor() as pool:
            x, y = gang.distribute(*trainers.dataset())
            assert "xgboost" not in sys.modules
            pool.submit(lambda: trainers.model("xgboost").fit(x, y)).result()
        print("done")
    """
    with other_client(client, source) as other:
        assert other.stdout.readline() == "done\n"
