"""Reports and checkpoints for LightGBM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlparse

from distributed import get_worker

from dask_gang._gangs.client.rounds import RoundReporter
from dask_gang._reports.rounds import Place

try:
    from lightgbm import Booster
    from lightgbm.callback import EarlyStopException
except ImportError as error:
    raise ImportError(
        "dask_gang.lightgbm needs LightGBM: pip install 'dask-gang[lightgbm]'"
    ) from error

__all__ = ["ReportCallback"]


class ReportCallback(RoundReporter):
    """Reports each round's evaluation, as ``{"round": 7, "valid-l2": 0.3}``, and checkpoints.

    It works in ``lightgbm.train``, in the estimators and, inside a gang, in ``lightgbm.dask``.
    There each worker evaluates only its own rows, and a metric is the plain mean of their values.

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
        The latest booster, or None. Pass it as ``init_model`` to go on from it.
    """

    @property
    def rounds(self) -> int:
        """How many rounds the checkpoint has. LightGBM adds those that it is asked for to them."""
        booster = self.checkpoint
        return 0 if booster is None else int(booster.current_iteration())

    def __call__(self, env: Any) -> None:
        def booster() -> Any:
            # A pickle of the live one would keep the addresses of its peers.
            return Booster(model_str=env.model.model_to_string(num_iteration=-1))

        results = env.evaluation_result_list or []
        metrics = {f"{data}-{metric}": float(value) for data, metric, value, *_ in results}
        place = _place(env.params) if self._route else Place(0, 1)
        if self._end_round(env.iteration + 1, metrics, booster, place):
            raise EarlyStopException(env.iteration, results)


def _place(params: Mapping[str, Any]) -> Place:
    machines = params["machines"].split(",")
    own = f"{urlparse(get_worker().address).hostname}:{params['local_listen_port']}"
    return Place(machines.index(own), len(machines))
