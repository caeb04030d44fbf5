"""Reports and checkpoints for XGBoost."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from dask_gang._gangs.client.rounds import RoundReporter
from dask_gang._gangs.worker.rank import Rank
from dask_gang._reports.rounds import Place
from dask_gang._reports.scores import WORKER_MEAN, as_scores

try:
    from xgboost import collective
    from xgboost.callback import TrainingCallback
    from xgboost.core import XGBoostError
    from xgboost.tracker import RabitTracker
except ImportError as error:
    raise ImportError(
        "dask_gang.xgboost needs XGBoost: pip install 'dask-gang[xgboost]'"
    ) from error

__all__ = ["ReportCallback", "communicator"]

#: For how many seconds the tracker waits for the ranks to take their leave of it.
_PATIENCE = 60
_TRACKER = "dask-gang: XGBoost's tracker"


class ReportCallback(RoundReporter, TrainingCallback):  # type: ignore[misc]
    """Reports each round's evaluation, as ``{"round": 7, "valid-rmse": 0.3}``, and checkpoints.

    It works in ``xgboost.train``, in the estimators and, inside a gang, in ``xgboost.dask``.
    Of AUC and of a custom metric, XGBoost on several workers has only a mean of their values. That
    is reported under a name such as ``"valid-auc-worker-mean"``.

    Parameters
    ----------
    to
        The rank or trial to report to. Without one, the callback itself keeps the checkpoint.
    checkpoint_every
        Give the booster as the checkpoint after every so many rounds, or never with None.
    on_report
        A function that gets each round's metrics, in the process that made the callback.

    Attributes
    ----------
    reports
        The metrics of each round.
    checkpoint
        The latest booster, or None. Pass it as ``xgb_model`` to go on from it.
    """

    @property
    def rounds(self) -> int:
        """How many rounds the checkpoint has. XGBoost adds those that it is asked for to them."""
        booster = self.checkpoint
        return 0 if booster is None else int(booster.num_boosted_rounds())

    def after_iteration(
        self, model: Any, epoch: int, evals_log: Mapping[str, Mapping[str, Sequence[float]]]
    ) -> bool:
        place = Place(collective.get_rank(), collective.get_world_size())
        if epoch == 0:
            self._learner = json.loads(model.save_config())["learner"] if place.size > 1 else None
        metrics = {}
        if place.rank == 0 or not self._is_copy:  # Every worker has the same numbers.
            for data, log in evals_log.items():
                for index, (metric, history) in enumerate(log.items()):
                    # A custom metric with a built-in one's name adds a second value to its history.
                    each_round = max(len(history) // (epoch + 1), 1)
                    for repeat, value in enumerate(history[-each_round:]):
                        is_mean = self._is_worker_mean(metric, None if repeat else index)
                        metrics[f"{data}-{metric}{WORKER_MEAN if is_mean else ''}"] = float(value)
        return self._end_round(model.num_boosted_rounds(), as_scores(metrics), lambda: model, place)

    def _is_worker_mean(self, metric: str, index: int | None) -> bool:
        """``index`` is the metric's place among those of its data set. Built-in ones come first."""
        if self._learner is None:
            return False
        if index is None or index >= len(self._learner["metrics"]):
            return True
        # The AUC of a ranking is a mean of whole queries, which no worker shares with another.
        is_ranking = self._learner["objective"]["name"].startswith("rank:")
        return metric in ("auc", "aucpr") and not is_ranking


@contextmanager
def communicator(rank: Rank) -> Iterator[None]:
    """Within the block, ``xgboost.train`` on every rank trains one model on all their data.

    It is a collective. Build the ``DMatrix`` inside the block too.
    """
    if not isinstance(rank, Rank):
        raise TypeError(f"rank must be the first argument of a gang's function, not {rank!r}")
    link, tracker = rank._link, None
    link.clean_up()  # An earlier block of this rank may have ended with an error.
    if rank.index == 0:
        tracker = RabitTracker(rank.size, link.worker.ip.strip("[]"), sortby="task")
        tracker.start()
    arguments = rank.broadcast(tracker and tracker.worker_args())

    def tear_down() -> None:
        with suppress(XGBoostError):  # It names a peer that has gone, as the run's error has done.
            collective.finalize()
        if tracker is not None:
            threading.Thread(target=_see_off, args=[tracker], name=_TRACKER, daemon=True).start()

    # After an error the sockets stay open until that error has been reported.
    link.cleanups.append(tear_down)
    collective.init(**arguments, dmlc_task_id=f"{rank.index:09d}")
    yield
    link.meet("the end of communicator()", None)
    link.cleanups.remove(tear_down)
    collective.finalize()
    if tracker is not None:
        tracker.wait_for(_PATIENCE)


def _see_off(tracker: RabitTracker) -> None:
    """Keep the tracker for the ranks that stop later, or each would try to reach it for long.

    A lost rank never takes its leave, so rank 0 does not wait for this.
    """
    with suppress(XGBoostError):
        tracker.wait_for(_PATIENCE)
    with suppress(XGBoostError):
        tracker.free()
