"""From the trials of a search to the rows of ``cv_results_``, its errors and its warnings."""

from __future__ import annotations

import math
import warnings
from typing import Any

from sklearn.model_selection._validation import _warn_or_raise_about_fit_failures

from dask_gang._errors import add_note
from dask_gang._text import plural
from dask_gang._values import payload
from dask_gang.sklearn._fits import CODE, POLICY, RAISED, REPEATS, parameters
from dask_gang.sklearn._identity import digest
from dask_gang.trials import Trial
from dask_gang.trials._trial import TrialState


def latest(trials: list[Trial]) -> dict[int, Trial]:
    """The last trial of each candidate, by the id of its first."""
    return {trial.config.get(REPEATS, trial.id): trial for trial in trials}


def has_raised(trial: Trial) -> bool:
    return bool(trial.results) and RAISED in trial.results[-1]


def has_other_code(trial: Trial) -> bool:
    """Whether the code behind the trial's parameters has changed since it was scored."""
    noted = trial.results[0].get(CODE) if trial.results else None
    return noted is not None and noted != digest(parameters(trial.config))


def was_stopped_by_other(trial: Trial, policy: str | None) -> bool:
    """Whether the trial lacks folds because of a policy that the search no longer has."""
    state = TrialState.of(trial)
    was_stopped = state.status == "TERMINATED" and state.verdict != "done" and not state.is_cut
    return was_stopped and bool(state.results) and state.results[-1].get(POLICY) != policy


def raise_first_error(trials: list[Trial]) -> None:
    """Raise the error of the first candidate that could not be evaluated.

    That candidate might have won, so no other may be returned as the best.
    """
    for trial in trials:
        if has_raised(trial):
            raise payload.load_error(trial.results[-1][RAISED])
    for trial in trials:
        if trial.error is not None:
            add_note(
                trial.error,
                f"The search has no result, because the candidate {parameters(trial.config)} was "
                f"interrupted {plural(trial.failures, 'time')}, and max_failures allows no more.",
            )
            raise trial.error


def fold_rows(trials: list[Trial], folds: int, error_score: Any) -> list[list[dict[str, Any]]]:
    """A row for each fold of each trial. Warn of failures, or raise, as scikit-learn does."""
    results = [result for trial in trials for result in trial.results]
    if results:
        failures = [{"fit_error": result.get("fit_error")} for result in results]
        _warn_or_raise_about_fit_failures(failures, error_score)
    for text in (text for result in results for text in result.get("score_errors", ())):
        warnings.warn(
            "Scoring failed. The score on this train-test partition for these parameters will be "
            f"set to {error_score}. Details: \n{text}",
            UserWarning,
            stacklevel=6,
        )
    scores = (result.get("test_scores") for result in results)
    names = next((one for one in scores if isinstance(one, dict)), None)

    def row(result: dict[str, Any], missing: Any) -> dict[str, Any]:
        row = {key: result.get(key, math.nan) for key in ("fit_time", "score_time")}
        for key in ("test_scores", "train_scores"):
            row[key] = result.get(key, missing)
            if names is not None and not isinstance(row[key], dict):
                row[key] = dict.fromkeys(names, row[key])
        return row

    return [
        [row(result, error_score) for result in trial.results]
        + [row({}, math.nan)] * (folds - len(trial.results))
        for trial in trials
    ]
