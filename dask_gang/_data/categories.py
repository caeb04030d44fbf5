"""Gives all partitions the same categories.

Dask finds the categories of each partition apart, as when it reads CSV files. Trainers and ranks
work with the codes, which would then mean something else on each member.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from dask_gang._data.rows import is_pandas

#: The type of each categorical column, by its name. A series is one column.
Categories = Mapping[Hashable, Any]


def of(partition: Any) -> Categories:
    if not is_pandas(partition):
        return {}
    types = partition.dtypes.items() if partition.ndim == 2 else [(partition.name, partition.dtype)]
    return {name: dtype for name, dtype in types if dtype.name == "category"}


def unite(*partitions: Categories) -> Categories:
    """The categories of all partitions together.

    Unordered categories come in the order in which they appear, as after ``compute()``.
    """
    names = dict.fromkeys(name for each in partitions for name in each)
    return {n: _unite(n, [each[n] for each in partitions if n in each]) for n in names}


def _unite(name: Hashable, dtypes: Sequence[Any]) -> Any:
    import pandas as pd

    # A column without values has categories of an arbitrary type.
    each = [d.categories for d in dtypes if len(d.categories)] or [dtypes[0].categories]
    if len({part.dtype.kind in "iuf" for part in each}) > 1:
        raise TypeError(
            f"the categories of {name!r} are numbers in some partitions and not in others. "
            "Convert the column to one type before you make it categorical."
        )
    united = each[0].append(each[1:]).unique()
    if not any(dtype.ordered for dtype in dtypes):
        return pd.CategoricalDtype(united)
    longest = max(each, key=len)
    order = longest if len(longest) == len(united) else united.sort_values()
    if not all(pd.Index(order.get_indexer(part)).is_monotonic_increasing for part in each):
        raise ValueError(
            f"the partitions do not agree on the order of the categories of {name!r}. "
            "State it, as in astype(pandas.CategoricalDtype([...], ordered=True))."
        )
    return pd.CategoricalDtype(order, ordered=True)


def longest(collections: Sequence[Categories]) -> Categories:
    """For each column name, the dtype with the most categories, which extends the earlier ones."""
    pairs = [pair for each in collections for pair in each.items()]
    return dict(sorted(pairs, key=lambda pair: len(pair[1].categories)))


def continuing(earlier: Categories, found: Categories, declared: Categories) -> Categories:
    """New dtypes that start with the ``earlier`` categories of a column, so that codes agree.

    Categories that the user has ``declared`` stay as they are.
    """
    continued = {}
    for name in found.keys() & earlier.keys() - {None}:
        old, new = earlier[name], found[name]
        alike = old.categories.dtype == new.categories.dtype and not (old.ordered or new.ordered)
        if alike and (name not in declared or declared[name] != new):
            continued[name] = _unite(name, [old, new])
    return continued


def recode(partition: Any, categories: Categories) -> Any:
    def column(values: Any, dtype: Any) -> Any:
        # astype would do nothing if the same unordered categories came in another order.
        values = values.astype("category")
        return values.cat.set_categories(dtype.categories, ordered=dtype.ordered)

    if not categories:
        return partition
    if partition.ndim == 1:
        return column(partition, *categories.values())
    partition = partition.copy(deep=False)
    for position, name in enumerate(partition.columns):
        if name in categories:
            recoded = column(partition.iloc[:, position], categories[name])
            partition.isetitem(position, recoded.array)
    return partition
