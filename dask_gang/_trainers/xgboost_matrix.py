"""Feeds XGBoost's quantile matrices page by page. This module imports XGBoost."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Mapping
from typing import Any

import xgboost

from dask_gang._dask.workdirs import new_workdir

#: Begins a pass over the pages. Each has the features, and perhaps the labels and the weights.
Pages = Callable[[], Generator[list[Any], None, None]]

_OF_EACH_PAGE: list[str] = ["feature_names", "feature_types"]


class _Feed(xgboost.DataIter):  # type: ignore[misc]
    def __init__(self, pages: Pages, fields: Mapping[str, Any], folder: str | None) -> None:
        self._begin, self._fields = pages, fields
        self._pages: Generator[list[Any], None, None] | None = None
        #: A ``KeyboardInterrupt`` for `build` to raise. XGBoost's C code would drop it, and return
        #: a matrix of only the pages before it.
        self.interruption: BaseException | None = None
        super().__init__(cache_prefix=folder and os.path.join(folder, "pages"), on_host=False)

    def reset(self) -> None:
        pages, self._pages = self._pages, None
        if pages is not None:
            pages.close()

    def next(self, input_data: Callable[..., None]) -> bool:
        try:
            self._pages = self._pages or self._begin()
            if (page := next(self._pages, None)) is None:
                return False
            input_data(**dict(zip(("data", "label", "weight"), page, strict=False)), **self._fields)
        except Exception:
            raise
        except BaseException as error:
            self.interruption = error
            raise RuntimeError("the reading was interrupted") from None
        return True


def build(pages: Pages, on_disk: bool, directory: str | None, options: Mapping[str, Any]) -> Any:
    """Build a matrix. With ``on_disk``, it has a folder in ``directory`` while it lives."""
    options = {"enable_categorical": True, **options}
    fields = {key: options.pop(key) for key in _OF_EACH_PAGE if key in options}
    folder = new_workdir(directory, "dask-gang-xgboost") if on_disk else None
    feed = _Feed(pages, fields, None if folder is None else folder.dir_path)
    try:
        if folder is None:
            return xgboost.QuantileDMatrix(feed, **options)
        matrix = xgboost.ExtMemQuantileDMatrix(feed, **options)
        vars(matrix)["_dask_gang_folder"] = folder
        return matrix
    finally:
        feed.reset()
        if feed.interruption is not None:
            raise feed.interruption
