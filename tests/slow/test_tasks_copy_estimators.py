"""A child gets a copy of the package's own estimator, as of any other argument."""

import threading

from sklearn.linear_model import Ridge

from dask_gang import gather, spawn, task
from dask_gang.sklearn import GangSearchCV


def test_each_child_sees_the_search_as_it_was_at_its_spawn():
    @task
    def parent():
        all_spawned = threading.Event()
        spawn(all_spawned.wait, 60)  # This keeps the only thread from starting the others early.
        search, handles = GangSearchCV(Ridge(), {"alpha": [1]}), []
        for folds in (2, 3, 4):
            search.set_params(cv=folds, estimator__tol=folds)
            handles.append(spawn(lambda own: (own.cv, own.estimator.tol), search))
        all_spawned.set()
        return gather(handles)

    assert parent() == [(2, 2), (3, 3), (4, 4)]
