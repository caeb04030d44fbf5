"""Data, reports and checkpoints for XGBoost."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from dask_gang import _arguments
from dask_gang._data.batches.public import Batches, seat_of
from dask_gang._errors import GangError
from dask_gang._gangs.client.rounds import RoundReporter
from dask_gang._gangs.worker.rank import Rank
from dask_gang._reports.rounds import Place
from dask_gang._reports.scores import WORKER_MEAN, as_scores
from dask_gang._runtime.scope import current_scope
from dask_gang._trainers.xgboost_group import in_group

try:
    import numpy as np
    from xgboost import collective
    from xgboost.callback import CallbackContainer, TrainingCallback

    from dask_gang._trainers import xgboost_matrix
    from dask_gang._trainers.xgboost_resuming import resumable
except ImportError as error:
    raise ImportError(
        "dask_gang.xgboost needs XGBoost: pip install 'dask-gang[xgboost]'"
    ) from error

__all__ = ["ReportCallback", "communicator", "matrix"]


class ReportCallback(RoundReporter, TrainingCallback):  # type: ignore[misc]
    """Reports each round's evaluation, as ``{"round": 7, "valid-rmse": 0.3}``, and checkpoints.

    It works in ``xgboost.train``, in the estimators and, inside a gang, in ``xgboost.dask``.
    Of AUC and of a custom metric, XGBoost on several workers has only a mean of their values. That
    is reported under a name such as ``"valid-auc-worker-mean"``.

    A fit that goes on from a checkpoint draws the samples, and stops at the round, of an
    undisturbed fit with this callback.

    Parameters
    ----------
    to
        The rank or trial to report to. Without one, the callback itself keeps the checkpoint.
    checkpoint_every
        Give the booster as the checkpoint after every so many rounds, or never with None. A trial
        also gets one when it needs one; see Notes.
    on_report
        A function that gets each round's metrics, in the process that made the callback.

    Attributes
    ----------
    reports
        The metrics of each round.
    checkpoint
        The latest booster, or None. Pass it as ``xgb_model`` to go on from it.

    Notes
    -----
    A trial gets the booster of the round at which it is paused, or at which it ends among the best.
    If its fit ends first, it gets the model that the fit returns, which early stopping may have
    cut back to the best round. After ``stop_trial`` on a running trial, and with
    ``ReportCallback(rank)`` under ``trial.run``, the latest regular checkpoint remains.

    In ``xgboost.dask``, each round goes back to the process that called ``fit``, and waits for it.
    The workers' mean is reported for ``auc`` and ``aucpr``, except in ranking or if one worker has
    all the rows.

    Each round's samples depend only on your seed and the round's number, so they are not those of a
    fit without the callback. A checkpoint has the ``best_iteration`` up to its own round, and early
    stopping goes on from there, also with other parameters. It starts afresh if the metric has
    another name, or from the model that a fit has returned, so start from that model if the
    validation data has changed.

    A resumed fit differs from an undisturbed one in these cases:

    - On a gang of another size, with rows on other workers, or with ``approx`` and ``subsample``,
      it has other bins and samples.
    - With ``lambdarank_pair_method="mean"``, it repeats the random numbers of that feature.
    - A schedule such as ``LearningRateScheduler`` counts from 0 again, so add `rounds` to it.
    """

    @property
    def rounds(self) -> int:
        """How many rounds the checkpoint has. A resumed fit adds its own rounds to these."""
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
        round = model.num_boosted_rounds()
        return self._end_round(round, as_scores(metrics), lambda: model, place) is None

    def _copy(self, booster: Any) -> Any:
        return booster.copy()

    def _is_worker_mean(self, metric: str, index: int | None) -> bool:
        """Whether XGBoost's value of the metric is only a mean of the workers' values.

        ``index`` is the metric's place among those of its data set. Built-in ones come first.
        """
        if self._learner is None:
            return False
        if index is None or index >= len(self._learner["metrics"]):
            return True
        # The AUC of a ranking is a mean of whole queries, which no worker shares with another.
        is_ranking = self._learner["objective"]["name"].startswith("rank:")
        return metric in ("auc", "aucpr") and not is_ranking


def communicator(rank: Rank) -> AbstractContextManager[None]:
    """Within the block, ``xgboost.train`` on every rank trains one model on all their data.

    It is a collective. Build the ``DMatrix`` inside the block too.
    """
    if not isinstance(rank, Rank):
        raise TypeError(f"rank must be the first argument of a gang's function, not {rank!r}")
    return rank.xgboost_group()


def matrix(rank: Rank | None, batches: Batches, on_disk: bool = False, **options: Any) -> Any:
    """A ``QuantileDMatrix`` of this rank's even share of the rows, which is never in memory whole.

    On several ranks it is a collective, within `communicator`.

    Parameters
    ----------
    batches
        ``Batches(X)``, ``Batches(X, y)`` or ``Batches(X, y, weights)``. Its options do not count:
        the matrix has all rows, in their order. Categorical columns stay categorical.
    on_disk
        Use XGBoost's external memory. The files are in the worker's local directory, and go with
        the matrix.
    **options
        XGBoost's own, such as ``max_bin``, and ``ref`` for the matrix of a validation set.
    """
    seat = seat_of(rank)
    if not isinstance(batches, Batches):
        raise TypeError(f"batches must be a dask_gang.Batches, not {_arguments.shown(batches)}")
    _arguments.flag(on_disk, "on_disk")
    if (count := len(batches._recipe.columns)) > 3:
        raise ValueError(f"a matrix takes features, labels and weights, not {count} collections")
    if collective.get_world_size() != seat.size:
        raise GangError(
            "each rank would train on its own rows alone. Make the matrix of this rank inside "
            '"with dask_gang.xgboost.communicator(rank):".'
        )
    scope = current_scope()
    directory = None if scope is None else scope.worker.local_directory
    batches._pages(seat)  # Too few rows are an error here, and not within XGBoost's collectives.
    return xgboost_matrix.build(partial(batches._pages, seat), on_disk, directory, options)


def _before_training(container: CallbackContainer, model: Any) -> Any:
    """Make a reported fit resumable. Only this container can reach the fit's other callbacks."""
    reporters = [one for one in container.callbacks if isinstance(one, ReportCallback)]
    is_reported = bool(reporters)
    if in_group.get():  # If only some ranks report, all must still sample and stop alike.
        is_reported = collective.allreduce(np.array([len(reporters)]), collective.Op.MAX)[0] > 0
    if is_reported:
        container.callbacks = resumable(container.callbacks, reporters)
    return _plain_before_training(container, model)


_plain_before_training = CallbackContainer.before_training
CallbackContainer.before_training = _before_training
