"""Reports and checkpoints for XGBoost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from dask_gang._gangs.client.rounds import RoundReporter
from dask_gang._gangs.worker.rank import Rank
from dask_gang._reports.rounds import Place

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


class ReportCallback(RoundReporter, TrainingCallback):  # type: ignore[misc]
    """Reports each round's evaluation, as ``{"round": 7, "valid-rmse": 0.3}``, and checkpoints.

    It works in ``xgboost.train``, in the estimators and, inside a gang, in ``xgboost.dask``.

    Parameters
    ----------
    to
        The rank or trial to report to. Without one, the callback itself keeps the checkpoint.
    checkpoint_every
        Give the booster as the checkpoint after every so many rounds, or never with None.
    on_report
        It is called with each round's metrics, in the process that made the callback.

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
        metrics = {
            f"{data}-{metric}": float(history[-1])
            for data, log in evals_log.items()
            for metric, history in log.items()
            if place.rank == 0 or not self._is_copy  # Every worker has the same numbers.
        }
        return self._end_round(model.num_boosted_rounds(), metrics, lambda: model, place)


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
        # Both complain of a peer that has gone, which the run's own error has said already.
        with suppress(XGBoostError):
            collective.finalize()
        if tracker is not None:
            with suppress(XGBoostError):
                tracker.free()

    # After an error the sockets stay open until that error has been reported.
    link.cleanups.append(tear_down)
    collective.init(**arguments, dmlc_task_id=f"{rank.index:09d}")
    yield
    link.meet("the end of communicator()", None)
    link.cleanups.remove(tear_down)
    collective.finalize()
    if tracker is not None:
        tracker.wait_for(_PATIENCE)
