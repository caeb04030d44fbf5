"""GangSearchCV against one distributed fit at a time on all workers."""

import dask.array as da
import numpy as np
from common import cluster_client, report, seconds
from distributed import wait
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold
from xgboost.collective import Config
from xgboost.dask import DaskXGBRegressor

from dask_gang import reserve
from dask_gang.sklearn import GangSearchCV

ROWS, FOLDS, DEPTHS = 20_000, 2, [2, 3, 4, 5]


def model(**options):
    return DaskXGBRegressor(
        n_estimators=30, coll_cfg=Config(tracker_host_ip="127.0.0.1"), **options
    )


def main():
    X = np.random.default_rng(0).normal(size=(ROWS, 10))
    y = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2])
    with cluster_client(4):
        # The fits that go one at a time get their folds ready and evenly spread, off the clock.
        with reserve(4) as gang:
            folds = [
                (*gang.distribute(X[train], y[train]), gang.distribute(X[test]), y[test])
                for train, test in KFold(FOLDS).split(X)
            ]
        collections = [c.persist() for c in (da.from_array(X, (ROWS // 4, 10)), da.from_array(y))]
        wait(collections)

        def one_at_a_time(depths):
            for depth in depths:
                for X_train, y_train, X_test, y_test in folds:
                    fitted = model(max_depth=depth).fit(X_train, y_train)
                    r2_score(y_test, fitted.predict(X_test).compute())

        def side_by_side(workers):
            options = {"cv": FOLDS, "refit": False, "error_score": "raise", "progress": False}
            search = GangSearchCV(
                model(), {"max_depth": DEPTHS}, workers_per_fit=workers, **options
            )
            search.fit(*collections)

        one_at_a_time(DEPTHS[:1])  # Every worker imports what it needs.
        side_by_side(1)
        theirs = seconds(lambda: one_at_a_time(DEPTHS))
        for workers in (2, 1):
            ours = seconds(lambda workers=workers: side_by_side(workers))
            report(
                f"{FOLDS * len(DEPTHS)} fits in gangs of {workers}, against one at a time on all 4",
                f"{theirs / ours:.2f}x as fast ({ours:.1f} s against {theirs:.1f} s)",
                "faster",
                ours < theirs,
            )


if __name__ == "__main__":
    main()
