"""Ranks trials, which also decides whose last checkpoints are kept."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from heapq import nsmallest
from typing import Any

from dask_gang.trials._states import ERROR
from dask_gang.trials._trial import Settings, TrialState, Verdict

Standing = tuple[float, int]


def standing(trial: TrialState, result: Mapping[str, Any], verdict: Verdict) -> Standing | None:
    """The sort key of a trial with this last result, or None if it cannot be the best."""
    settings = trial.settings
    if trial.status is ERROR or not trial.is_feasible:
        return None
    if settings.best_of == "finished" and verdict != "done":
        return None
    cost = settings.cost(result)
    return None if math.isnan(cost) else (cost, trial.id)


def ranked(trials: Iterable[TrialState], most: int) -> list[TrialState]:
    """Up to ``most`` trials, best first by their last results."""
    scored = (t for t in trials if t.results and not t.has_just_inherited)
    entries = ((standing(t, t.results[-1], t.verdict), t) for t in scored)
    best = nsmallest(most, (e for e in entries if e[0] is not None), key=lambda e: e[0] or ())
    return [trial for _, trial in best]


class Podium:
    """The ``keep_best`` best of the ended trials that have a checkpoint."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._trials: list[TrialState] = []

    def has_room_for(self, trial: TrialState, result: Mapping[str, Any], verdict: Verdict) -> bool:
        """Whether the trial would get a place if it ended with this result."""
        if not self._settings.keep_best or (place := standing(trial, result, verdict)) is None:
            return False
        if len(self._trials) < self._settings.keep_best:
            return True
        last = self._trials[-1]
        return place < (self._settings.cost(last.results[-1]), last.id)

    def enter(self, trial: TrialState) -> list[TrialState]:
        """Add an ended trial. Return the trials that are left without a place, perhaps itself."""
        entrants = [*self._trials, trial]
        self._trials = ranked(entrants, self._settings.keep_best)
        return [entrant for entrant in entrants if entrant not in self._trials]

    def withdraw(self, trial: TrialState) -> None:
        if trial in self._trials:
            self._trials.remove(trial)
