"""Spreads the validation sets of XGBoost's and LightGBM's ``fit`` over a gang."""

from __future__ import annotations

from typing import Any

from dask.base import is_dask_collection

from dask_gang._gangs.client.gang import Gang

#: Each of these is a list with one column for each validation set.
_COLUMNS = (
    "sample_weight_eval_set",
    "base_margin_eval_set",
    "eval_qid",
    "eval_sample_weight",
    "eval_init_score",
)
#: The parameters whose rows are those of a validation set, and so are not cut into folds.
NAMES = ("eval_set", "eval_X", "eval_y", *_COLUMNS)


def spread(params: dict[str, Any], gang: Gang) -> dict[str, Any]:
    """The parameters among `NAMES` as collections, since distributed estimators take no others."""
    given = {name: params[name] for name in NAMES if params.get(name) is not None}
    if "eval_set" in given:
        pairs = given["eval_set"]
        # LightGBM also takes one pair in place of a list of them.
        pairs = pairs if not pairs or isinstance(pairs[0], list | tuple) else [pairs]
        sets = [dict(zip(("eval_X", "eval_y"), pair, strict=True)) for pair in pairs]
    else:
        sets = []
        for name in sorted({"eval_X", "eval_y"} & given.keys()):
            _enter(sets, name, given[name] if isinstance(given[name], tuple) else [given[name]])
    for name in given.keys() & _COLUMNS:
        _enter(sets, name, given[name])
    for one in sets:
        if not all(map(is_dask_collection, one.values())):
            names = list(one)
            placed = gang.distribute(*(one[name] for name in names))
            one.update(zip(names, placed if len(names) > 1 else [placed], strict=True))
    result: dict[str, Any] = {}
    for name, value in given.items():
        if name == "eval_set":
            result[name] = [(one["eval_X"], one["eval_y"]) for one in sets]
        elif name in _COLUMNS:
            result[name] = [one.get(name) for one in sets]
        else:
            columns = tuple(one[name] for one in sets if name in one)
            result[name] = columns if isinstance(value, tuple) else columns[0]
    return result


def _enter(sets: list[dict[str, Any]], name: str, columns: Any) -> None:
    """Put each column under ``name`` into the set at its index, adding sets as needed."""
    sets.extend({} for _ in range(len(columns) - len(sets)))
    for one, column in zip(sets, columns, strict=False):
        if column is not None:
            one[name] = column
