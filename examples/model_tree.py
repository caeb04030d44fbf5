"""Fit a model tree, a decision tree with linear models as leaves, with tasks that wait on tasks.

    pip install . scikit-learn
    python examples/model_tree.py

Each node searches all features for its best split in parallel, and then fits its two subtrees in
parallel. The result is exactly that of the sequential algorithm.
"""

import time
from dataclasses import dataclass

import numpy as np
from distributed import Client, LocalCluster
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

from dask_gang import gather, spawn, task

MIN_ROWS = 25
CANDIDATES = 16


@dataclass(frozen=True)
class Leaf:
    weights: tuple
    intercept: float

    def predict(self, row):
        return np.dot(self.weights, row) + self.intercept


@dataclass(frozen=True)
class Split:
    feature: int
    threshold: float
    left: "Leaf | Split"
    right: "Leaf | Split"

    def predict(self, row):
        return (self.left if row[self.feature] <= self.threshold else self.right).predict(row)


def fit_leaf(X, y):
    """A linear model, and its squared error."""
    model = Ridge(alpha=0.1).fit(X, y)
    leaf = Leaf(tuple(model.coef_.tolist()), float(model.intercept_))
    return leaf, float(np.sum((model.predict(X) - y) ** 2))


def best_split(X, y, feature):
    """The least ``(error, feature, threshold)`` among the splits on one feature."""
    best = (np.inf, feature, 0.0)
    for threshold in np.unique(np.quantile(X[:, feature], np.linspace(0, 1, CANDIDATES))):
        left = X[:, feature] <= threshold
        if MIN_ROWS <= left.sum() <= len(y) - MIN_ROWS:
            error = fit_leaf(X[left], y[left])[1] + fit_leaf(X[~left], y[~left])[1]
            best = min(best, (error, feature, float(threshold)))
    return best


@task
def fit_tree(X, y, depth):
    leaf, error = fit_leaf(X, y)
    if depth == 0:
        return leaf
    splits = gather([spawn(best_split, X, y, feature) for feature in range(X.shape[1])])
    split_error, feature, threshold = min(splits)
    if split_error >= error:
        return leaf
    left = X[:, feature] <= threshold
    subtrees = gather([spawn(fit_tree, X[rows], y[rows], depth - 1) for rows in (left, ~left)])
    return Split(feature, threshold, *subtrees)


def fit_sequentially(X, y, depth):
    """The same algorithm without Dask, to compare with."""
    leaf, error = fit_leaf(X, y)
    if depth == 0:
        return leaf
    split_error, feature, threshold = min(best_split(X, y, f) for f in range(X.shape[1]))
    if split_error >= error:
        return leaf
    left = X[:, feature] <= threshold
    subtrees = [fit_sequentially(X[rows], y[rows], depth - 1) for rows in (left, ~left)]
    return Split(feature, threshold, *subtrees)


def main():
    X, y = load_diabetes(return_X_y=True)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        start = time.perf_counter()
        tree = client.submit(fit_tree, X, y, depth=4).result()
        print(f"Fitted on the cluster in {time.perf_counter() - start:.1f} s")
    error = np.sqrt(np.mean((np.array([tree.predict(row) for row in X]) - y) ** 2))
    linear = np.sqrt(fit_leaf(X, y)[1] / len(y))
    print(f"Training error {error:.1f}, against {linear:.1f} for one linear model")
    if tree != fit_sequentially(X, y, depth=4):
        raise SystemExit("The sequential fit differs")
    print("The sequential fit is exactly the same")


if __name__ == "__main__":
    main()
