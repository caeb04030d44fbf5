"""A fit on threads ends at its next round when it is stopped, and no worker is restarted."""

import asyncio
import os
import signal
import socket
import time
from contextlib import suppress

import dask
import numpy as np
import psutil
import pytest
from clusters import module_client, other_client, until
from distributed import Event, get_worker, wait
from distributed.worker_state_machine import RescheduleEvent
from leases import is_empty
from trainers import TRAINERS, dataset, error_of, model

from dask_gang import GangError, force_release, reserve, status, submit_gang

common_client = module_client(3, processes=True)


@pytest.fixture
def client(shared_client):
    return shared_client


def trains_again(trainer):
    with reserve(3) as gang:
        x, y = gang.distribute(*dataset())
        return error_of(model(trainer).fit(x, y), x, y) < 1


CTRL_C = {
    "out of the block": """
        with interrupted(), reserve(3) as gang:
            endless.fit(*gang.distribute(*dataset()))
        gang = reserve(3).acquire()
    """,
    "caught in the block": """
        gang = reserve(3).acquire()
        with gang.use(), interrupted():
            endless.fit(*gang.distribute(*dataset()))
    """,
    "on the data of a gang": """
        gang = reserve(3).acquire()
        with interrupted():
            endless.fit(*gang.distribute(*dataset()))
    """,
}


@pytest.mark.parametrize("where", CTRL_C)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_ctrl_c(client, trainer, where):
    source = f"""
        import contextlib
        from dask_gang import reserve
        from trainers import dataset, model
        interrupted = lambda: contextlib.suppress(KeyboardInterrupt)
        endless = model({trainer!r}, distributed.Event("started").set, rounds=10**6)
        {CTRL_C[where]}
        model({trainer!r}).fit(*gang.distribute(*dataset()))
        print("fitted:", endless.__sklearn_is_fitted__())
    """
    with other_client(client, source) as other:
        Event("started").wait()
        other.send_signal(signal.SIGINT)
        assert "fitted: False" in other.communicate()[0].splitlines()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_ranks_in_different_rounds_stop_at_the_same_one(client, threads, trainer, tmp_path):
    """One rank is stopped between two rounds, while its peers wait for it in the next."""
    gang = reserve(3).acquire()
    slow = gang.workers[1]

    def after_round(number):
        with open(tmp_path / get_worker().address.rpartition(":")[2], "a") as file:
            file.write(f"{number} ")
        if number == 2 and get_worker().address == slow:
            Event("started").set()
            Event(f"go on, {trainer}").wait()

    def each_round():
        Event(f"{trainer}, {get_worker().address}").set() if rounds.pop() == 3 else None

    rounds = list(range(99, -1, -1))
    estimator, options = model(trainer, each_round, rounds=100), {}
    if trainer == "xgboost":
        from xgboost.callback import TrainingCallback

        class Callback(TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                after_round(epoch)

        estimator.set_params(callbacks=[Callback()])
    else:
        options = {"callbacks": [lambda env: after_round(env.iteration)]}
    fit = threads.submit(estimator.fit, *gang.distribute(*dataset()), **options)
    Event("started").wait()
    Event(f"{trainer}, {gang.workers[0]}").wait()
    force_release(next(entry.id for entry in status().holders if entry.kind == "turn"))
    with pytest.raises(GangError, match="force_release"):
        fit.result()
    Event(f"go on, {trainer}").set()
    gang.release()
    until(is_empty)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["0 1 2 3 "] * 3
    assert trains_again(trainer)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_fit_is_stopped_before_one_rank_has_a_slot(client, threads, trainer):
    gang = reserve(3).acquire()
    x, y = gang.distribute(*dataset())
    wait([x, y])

    def delay_the_rank(dask_worker):
        """Only the rank is kept from its slot, since the fit's other tasks have to run."""
        execute = dask_worker.execute

        async def never(key, *, stimulus_id):
            if not str(key).startswith(("fn-", "_train_part")):
                return await execute(key, stimulus_id=stimulus_id)
            dask_worker.execute = execute
            while dask_worker.state.tasks[key].state != "cancelled":
                await asyncio.sleep(0.01)
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)

        dask_worker.execute = never

    def waiting_ranks(dask_worker):
        from dask_gang._trainers.stopping import RoundGateService

        return len(dask_worker.extensions["dask-gang"].service(RoundGateService).gates)

    client.run(delay_the_rank, workers=[gang.workers[1]])
    fit = threads.submit(model(trainer).fit, x, y)
    until(lambda: sum(client.run(waiting_ranks).values()) == 2)
    force_release(next(entry.id for entry in status().holders if entry.kind == "turn"))
    with pytest.raises(GangError, match="force_release"):
        fit.result()
    gang.release()
    assert trains_again(trainer)


def boost(rank, rounds):
    import xgboost

    from dask_gang.xgboost import ReportCallback, communicator

    def lag(report):
        """The last rank leaves after rank 0, which has the tracker."""
        if rank.attempt == 0 and rank.index == rank.size - 1:
            time.sleep(0.2)

    callback = ReportCallback(rank, checkpoint_every=2, on_report=lag)
    x = np.random.default_rng(rank.index).random((200, 4))
    with communicator(rank):
        options = {"xgb_model": callback.checkpoint, "callbacks": [callback]}
        left = (rounds if rank.attempt else 10**6) - callback.rounds
        booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(x, x.sum(axis=1)), left, **options)
    return rank.size, booster.num_boosted_rounds()


def test_a_loop_grows(client):
    other = reserve(1).acquire()
    with dask.config.set({"gang.grow-after": "100ms"}):
        future = submit_gang(boost, 200, size=3, min_size=2)
        until(lambda: future.reports)
        other.release()
        assert future.result() == [(3, 200)] * 3


def test_a_loop_is_preempted(client):
    future = submit_gang(boost, 200, size=3, preemptible=True)
    until(lambda: future.reports)
    reserve(3, priority=1).acquire().release()
    assert future.result() == [(3, 200)] * 3


def test_only_the_connections_of_xgboost_end_with_a_reset(client):
    """The race that a reset avoids is within XGBoost's own threads, and cannot be forced."""

    def resets(rank):
        from dask_gang.xgboost import communicator

        def lingers(connection):
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                return any(duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8))

        with communicator(rank):
            return sum(map(bool, map(lingers, psutil.Process().net_connections("tcp"))))

    assert submit_gang(resets, size=3).result() == [2, 2, 2]


def test_a_loop_is_cancelled(client):
    future = submit_gang(boost, 200, size=3)
    until(lambda: future.reports)
    future.cancel()
    assert trains_again("xgboost")
