"""Reports and checkpoints for LightGBM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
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

    from dask_gang._trainers import lightgbm_resuming
except ImportError as error:
    raise ImportError(
        "dask_gang.lightgbm needs LightGBM: pip install 'dask-gang[lightgbm]'"
    ) from error

__all__ = ["ReportCallback"]

lightgbm_resuming.install()


class ReportCallback(RoundReporter):
    """Reports each round's evaluation, as ``{"round": 7, "valid-l2": 0.3}``, and checkpoints.

    It works in ``lightgbm.train``, in the estimators and, inside a gang, in ``lightgbm.dask``.
    A metric is that of the rows of all workers. If their values do not give that, as for AUC or a
    custom metric, their plain mean is reported, under a name such as ``"valid-auc-worker-mean"``.

    A fit that goes on from a checkpoint draws the samples, and stops at the round, of an
    undisturbed fit with this callback. With DART or GOSS it draws other, fresh samples.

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
        The latest booster, or None. Pass it as ``init_model`` to go on from it.

    Notes
    -----
    A trial gets the booster of the round at which it is paused, or at which it ends among the best.
    If its fit ends first, it gets the model that the fit returns, which early stopping may have
    cut back to the best round. After ``stop_trial`` on a running trial, and with
    ``ReportCallback(rank)`` under ``trial.run``, the latest regular checkpoint remains.

    The workers' mean is reported for ``auc``, ``average_precision``, ``auc_mu``, ``r2`` and custom
    metrics, unless one worker has all the rows. Early stopping goes by the reported metrics, so all
    workers stop together. LightGBM's own ``evals_result_`` remains that of one worker, as does
    ``best_score_`` without early stopping. If ranks set LightGBM's network up themselves, each must
    pass ``ReportCallback(rank)``. Without the rank it sees only its own rows, and its names end in
    ``-this-worker``.

    Each round's samples depend only on your seed and the round's number, so they are not those of a
    fit without the callback. A checkpoint has no ``best_iteration``, and predicts with all its
    trees. Early stopping goes on from its best round, also with other parameters. It starts afresh
    if the metric has another name, or from the model that a fit has returned, so start from that
    model if the validation data has changed.

    LightGBM sets these limits to a resumed fit:

    - It refuses a fit of no rounds, so call it only while `rounds` is less than you want.
    - DART cannot drop the checkpoint's trees, and logs a warning. Each resume makes it more like
      plain boosting: at a learning rate of 0.9, an RMSE of 2.18 became 2.23 after one resume and
      3.16 after 19.
    - ``rf`` fails.
    - GOSS trains on all rows for its first ``1 / learning_rate`` rounds, and then draws fresh
      samples.
    - Early stopping acts only after a round that no pause has cut short. If the checkpoint is of
      the last round, one more is reported, and a trial that pauses at every step goes on to
      ``max_steps``. The best round is the same.
    - A checkpoint that went through ``save_model`` has lost its best round, and repeats the first
      round's sample. Pickle it instead.
    - On a gang of another size, or with rows on other workers, it has other bins and samples.
    - ``rank_xendcg`` and ``use_quantized_grad`` repeat their random numbers.
    - A schedule such as ``reset_parameter`` counts from 0 again, so add `rounds` to it.
    """

    @property
    def rounds(self) -> int:
        """How many rounds the checkpoint has. A resumed fit adds its own rounds to these."""
        booster = self.checkpoint
        return 0 if booster is None else int(booster.current_iteration())

    def __call__(self, env: Any) -> None:
        results = env.evaluation_result_list or []
        scores, round = self._scores(env, results), env.iteration + 1
        if not isinstance(env.model, Booster):  # The folds of lightgbm.cv cannot be resumed.
            self._end_round(round, scores, None, Place(0, 1))
            return
        fit = lightgbm_resuming.fit_of(env.model, round)
        fit.note(env.iteration, results)
        place = _place(env.params) if self._route else Place(0, 1)
        try:
            metrics = self._end_round(round, scores, partial(fit.checkpoint, env.model), place)
        except Exception:
            if self._route:  # Every worker leaves here, and LightGBM would not free the network.
                env.model.free_network()
            raise
        if metrics is None:
            raise EarlyStopException(env.iteration, results)
        fit.settle(metrics)

    def _settled(self, checkpoint: Any, metrics: dict[str, Any]) -> Any:
        if checkpoint is not None:
            lightgbm_resuming.settle_checkpoint(checkpoint, metrics)
        return checkpoint

    def _copy(self, booster: Any) -> Any:
        return Booster(model_str=booster.model_to_string())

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
