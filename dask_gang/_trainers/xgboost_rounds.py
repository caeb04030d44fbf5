"""The callback that stops an XGBoost fit with its gang. This module imports XGBoost."""

from __future__ import annotations

from typing import Any

from xgboost.callback import TrainingCallback

from dask_gang._trainers import stopping


class StopWithGang(TrainingCallback):  # type: ignore[misc]
    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        stopping.begin_round()
        return False
