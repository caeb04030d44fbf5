"""Tasks that train with the real XGBoost and LightGBM."""

import os
import threading

import pytest
from distributed import Client, Event

from dask_gang import gather, reserve, spawn, task


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_real_trainer_does_not_strand_parked_tasks(process_client, library):
    pytest.importorskip(library)

    def objective(y, predicted):
        # The training cannot end before the ticker, which is parked on the same thread, has run.
        address = os.environ["SCHEDULER"]
        with Client(address, set_as_default=False) as client:
            Event("training", client).set()
            assert Event("ticked", client).wait(60)
        return predicted - y, 0 * y + 1

    def ticker():
        Event("training").wait()
        Event("ticked").set()

    def train():
        import dask.array as da

        X = da.random.random((200, 3), chunks=(100, 3))
        with reserve(2) as gang:
            X, y = gang.distribute(X, X[:, 0])
            if library == "lightgbm":
                import lightgbm

                model = lightgbm.DaskLGBMRegressor(n_estimators=1, objective=objective, verbose=-1)
            else:
                import xgboost.dask

                config = xgboost.collective.Config(tracker_host_ip="127.0.0.1")
                model = xgboost.dask.DaskXGBRegressor(
                    n_estimators=1, objective=objective, coll_cfg=config
                )
            return model.fit(X, y).n_features_in_

    @task
    def parent():
        pin = threading.Lock()  # Keeps both children in place.
        return gather([spawn(lambda: pin and ticker()), spawn(lambda: pin and train())])

    address = process_client.scheduler.address
    process_client.run(lambda: os.environ.update(SCHEDULER=address))
    assert process_client.submit(parent).result() == [None, 3]
