"""Unmodified XGBoost and LightGBM fail as one inside a gang, and the cluster trains again."""

import signal

import dask
import pytest
from clusters import addresses, other_client, start_cluster, until
from distributed import Client, Event, get_worker
from leases import is_empty
from trainers import TRAINERS, dataset, error_of, model

from dask_gang import WorkerLostError, reserve, status


@pytest.fixture(scope="module")
def cluster():
    with dask.config.set({"gang.drain.grace": "1s"}), start_cluster(2, processes=True) as cluster:
        with Client(cluster):
            status()
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def trains_again(trainer):
    until(is_empty)
    with reserve(2) as gang:
        x, y = gang.distribute(*dataset())
        return error_of(model(trainer).fit(x, y), x, y) < 1


def on(worker, action):
    return lambda: action() if get_worker().address == worker else None


@pytest.mark.parametrize("trainer", TRAINERS)
class TestFaults:
    def test_rank_raises(self, client, trainer):
        def fail():
            raise FloatingPointError("the cause")

        with pytest.raises(FloatingPointError, match="the cause") as caught, reserve(2) as gang:
            model(trainer, on(gang.workers[1], fail)).fit(*gang.distribute(*dataset()))
        assert gang.workers[1] in caught.value.__notes__[-1]
        assert trains_again(trainer)

    def test_rank_dies(self, client, trainer):
        with reserve(2) as gang:
            estimator = model(trainer, on(gang.workers[1], lambda: signal.raise_signal(9)))
            with pytest.raises(WorkerLostError, match=gang.workers[1]):
                estimator.fit(*gang.distribute(*dataset()))
        assert trains_again(trainer)

    def test_worker_is_lost_before_the_rendezvous(self, client, threads, trainer):
        gang = reserve(2).acquire()
        x, y = gang.distribute(*dataset())
        victim = gang.workers[1]

        def die_at_the_rank(dask_worker):
            execute = dask_worker.execute

            def die_or_execute(key, **kwargs):
                if str(key).startswith(("fn-", "_train_part")):
                    signal.raise_signal(9)
                return execute(key, **kwargs)

            dask_worker.execute = die_or_execute

        client.run(die_at_the_rank, workers=[victim])
        with pytest.raises(WorkerLostError, match=victim), gang.use():
            model(trainer).fit(x, y)
        gang.release()
        assert trains_again(trainer)

    def test_ctrl_c_in_a_round_that_never_ends(self, client, trainer):
        source = f"""
            from dask_gang import reserve
            from trainers import dataset, model
            started, go = distributed.Event("started-{trainer}"), distributed.Event("go-{trainer}")
            try:
                with reserve(2) as gang:
                    hold = lambda: started.set() or go.wait()
                    model({trainer!r}, hold).fit(*gang.distribute(*dataset()))
            except KeyboardInterrupt:
                print("interrupted")
            with reserve(2) as gang:
                model({trainer!r}).fit(*gang.distribute(*dataset()))
            print("trained")
        """
        old = addresses(client)
        with other_client(client, source) as other:
            Event(f"started-{trainer}").wait()
            other.send_signal(signal.SIGINT)
            assert {"interrupted", "trained"} <= set(other.communicate()[0].splitlines())
        assert set(addresses(client)).isdisjoint(old), "the stuck ranks went with their workers"
