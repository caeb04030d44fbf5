"""Reports and checkpoints for LightGBM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlparse

from distributed import get_worker

from dask_gang._gangs.client.rounds import RoundReporter
from dask_gang._gangs.worker.rank import Rank
from dask_gang._reports.rounds import Place
from dask_gang._reports.scores import Score, as_scores, combine
from dask_gang._trainers.lightgbm_metrics import Scorer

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
    A metric is that of the rows of all workers. If their values do not give that, as for AUC or a
    custom metric, their plain mean is reported, under a name such as ``"valid-auc-worker-mean"``.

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
        scores, round = self._scores(env, results), env.iteration + 1
        if not self._route:
            self._end_round(round, scores, booster, Place(0, 1))
            return
        try:
            has_to_stop = self._end_round(round, scores, booster, _place(env.params))
        except Exception:
            env.model.free_network()  # Every worker leaves here, and LightGBM would not free it.
            raise
        if has_to_stop:
            raise EarlyStopException(env.iteration, results)

    def _scores(self, env: Any, results: Sequence[Any]) -> list[Score]:
        machines = _machines(env.model.params) if isinstance(env.model, Booster) else 1
        own = {f"{data}-{metric}": float(value) for data, metric, value, *_ in results}
        if machines == 1:
            return as_scores(own)
        if env.iteration == env.begin_iteration:
            self._scorer = Scorer()
        scores = self._scorer.scores(env.model, results)
        if self._is_copy:
            return scores
        if isinstance(self._to, Rank) and self._to.size == machines:
            return as_scores(combine(self._to.allgather(scores)))
        return as_scores({f"{name}-this-worker": value for name, value in own.items()})


def _machines(params: Mapping[str, Any]) -> int:
    """How many machines train one model together. The serial learner uses no network."""
    names = ("tree_learner", "tree", "tree_type", "tree_learner_type")
    learner = next((params[name] for name in names if name in params), "serial")
    return 1 if learner == "serial" else int(params.get("num_machines", 1))


def _place(params: Mapping[str, Any]) -> Place:
    machines = params["machines"].split(",")
    own = f"{urlparse(get_worker().address).hostname}:{params['local_listen_port']}"
    return Place(machines.index(own), len(machines))
