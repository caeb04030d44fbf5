"""The data of a search: readied once on the client, and placed once on each gang."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Set, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.delayed import delayed
from dask.sizeof import sizeof
from distributed import Client
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.metaestimators import _safe_split

from dask_gang._data.rows import for_dask
from dask_gang._gangs.client.gang import Gang
from dask_gang.sklearn import _eval_sets
from dask_gang.sklearn._partitions import Partitions, compute

#: Smaller data goes to each gang from the client. Larger is scattered, and so is sent only once.
_SMALL = 2**27
_DISTRIBUTED_PACKAGES = ("xgboost.dask", "lightgbm.dask", "dask_ml")


class Rows(NamedTuple):
    """The arguments of one call of ``fit`` or of a scorer."""

    X: Any
    y: Any
    params: dict[str, Any]


def takes_collections(estimator: Any) -> bool:
    """Whether the estimator, or one within it, trains on Dask's arrays and dataframes."""
    parts = [estimator, *estimator.get_params(deep=True).values()]
    modules = (kind.__module__ for part in parts for kind in type(part).__mro__)
    return any(module.startswith(_DISTRIBUTED_PACKAGES) for module in modules)


def count_rows(value: Any) -> int | None:
    """The number of rows, or None for a value that has none, such as a number or a dict."""
    if shape := getattr(value, "shape", None):
        return int(shape[0])
    has_rows = isinstance(value, Sized) and not isinstance(value, str | bytes | Mapping | Set)
    return len(value) if has_rows and not hasattr(value, "shape") else None


def as_collection(X: Any, partitions: int) -> Any:
    if is_dask_collection(X):
        return X
    if hasattr(X, "iloc"):
        import dask.dataframe as dd

        return dd.from_pandas(X, npartitions=partitions, sort=False)
    X = for_dask(X) if sparse.issparse(X) else np.asarray(X)
    chunks = (max(1, math.ceil(X.shape[0] / partitions)), *X.shape[1:])
    return da.from_array(X, chunks=chunks, asarray=False)


class LocalData:
    """For an ordinary estimator: all rows are on the first worker of each gang."""

    def __init__(self, X: Any, client: Client) -> None:
        self._X: Any = X
        if isinstance(X, Partitions):
            self.rows = sum(X.lengths)
        else:
            (X,) = indexable(X)
            self._X, self.rows = ship(X, client), count_rows(X) or 0

    def place(self) -> None:
        """Bring all of ``X`` into this worker's memory, unless it is there already."""
        self._X = self._X.gather() if isinstance(self._X, Partitions) else compute(self._X)[0]

    def cut(self, model: Any, rows: Rows, chosen: Any, train: Any) -> Rows:
        """A copy of the ``chosen`` rows, since an estimator may write to its input.

        ``train`` selects the columns if ``X`` is a precomputed kernel.
        """
        is_kernel_frame = hasattr(self._X, "iloc") and get_tags(model).input_tags.pairwise
        whole = self._X.to_numpy() if is_kernel_frame else self._X
        X, _ = _safe_split(model, whole, None, chosen, train)
        return cut_labels(rows._replace(X=X), chosen, self.rows)


class SpreadData:
    """For a distributed estimator: each fold is spread over the members of each gang."""

    def __init__(self, X: Partitions, estimator: Any) -> None:
        self._X = X
        self._has_classes = is_classifier(estimator)
        self._eval_sets: dict[str, Any] | None = None
        self.rows = sum(X.lengths)

    def for_scorer(self, rows: Rows, chosen: Any, gang: Gang) -> Rows:
        """The ``chosen`` rows, with ``X`` spread over the gang and labels and weights in memory."""
        chosen = np.sort(chosen)
        X, _ = self._X.take([chosen])
        return cut_labels(rows._replace(X=gang.distribute(X)), chosen, self.rows)

    def for_fit(self, rows: Rows, chosen: Any, gang: Gang) -> Rows:
        if self._eval_sets is None:
            self._eval_sets = _eval_sets.spread(rows.params, gang)
        rows = rows._replace(
            params={n: v for n, v in rows.params.items() if n not in self._eval_sets}
        )
        shares = self._deal(np.sort(chosen), rows.y, len(gang.workers))
        X, counts = self._X.take(shares)
        _, y, params = cut_labels(rows, np.concatenate(shares), self.rows)
        names = [name for name, value in rows.params.items() if count_rows(value) == self.rows]
        columns = [np.asarray(v) for v in (y, *(params[name] for name in names)) if v is not None]
        arrays = [da.from_array(column, chunks=(counts, *column.shape[1:])) for column in columns]
        X, *arrays = gang.distribute(X, *arrays) if arrays else [gang.distribute(X)]
        y = None if y is None else arrays.pop(0)
        return Rows(X, y, {**params, **dict(zip(names, arrays, strict=True)), **self._eval_sets})

    def _deal(self, chosen: Any, y: Any, members: int) -> list[Any]:
        """Split ``chosen`` so that every member gets every class, as LightGBM needs.

        Return the rows of each member, or just ``[chosen]`` if the original order will do.
        """
        if not self._has_classes or members == 1:
            return [chosen]
        labels = np.ravel(_safe_indexing(y, chosen))
        if len(labels) != len(chosen):  # A row has several labels.
            return [chosen]
        classes, codes = np.unique(labels, return_inverse=True)
        bounds = np.arange(members + 1) * len(chosen) // members
        if all(len(np.unique(share)) == len(classes) for share in np.split(codes, bounds[1:-1])):
            return [chosen]
        by_class = chosen[np.argsort(codes, kind="stable")]
        # Deal first to the members to which `distribute` gives one more row than to the others.
        turns = np.argsort(np.argsort(-np.diff(bounds), kind="stable"))
        return [np.sort(by_class[turn::members]) for turn in turns]


@dataclass
class Labels:
    """All data of a search but ``X``. It is small, and is needed in memory to find the folds."""

    y: Any
    fit_params: dict[str, Any]
    score_params: dict[str, Any]
    #: The numbers of the training and the test rows of each fold.
    splits: list[tuple[Any, Any]]


def ship(value: Any, client: Client) -> Any:
    """Something that is quick to send, and that `compute` turns into ``value`` on a worker."""
    is_small = sizeof(vars(value) if isinstance(value, Labels) else value) < _SMALL
    return value if is_small else _Scattered(value, client)


class _Scattered:
    """A scattered value. It pickles as a `Delayed`, or in full once the cluster's copy is lost."""

    def __init__(self, value: Any, client: Client) -> None:
        self._value = value
        self._future = client.scatter([value], hash=False)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        sent = delayed(self._future) if self._future.status == "finished" else self._value
        return operator.getitem, ([sent], 0)


def check_rows(rows: int, y: Any, params: Mapping[str, Any]) -> None:
    given = {"y": y, "sample_weight": params.get("sample_weight"), "groups": params.get("groups")}
    for name, value in given.items():
        if (count := count_rows(value)) not in (None, rows):
            raise ValueError(f"X has {rows:,} rows, and {name} has {count:,}")


def cut_labels(rows: Rows, chosen: Any, total: int) -> Rows:
    """Choose the rows of ``y``, and of each parameter that has one entry for each row."""

    def cut(value: Any) -> Any:
        return _safe_indexing(*indexable(value), chosen) if count_rows(value) == total else value

    return Rows(rows.X, cut(rows.y), {name: cut(value) for name, value in rows.params.items()})
