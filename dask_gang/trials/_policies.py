"""Policies decide which trials are worth more steps."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from dask_gang._arguments import whole_number
from dask_gang.trials._trial import Settings, Trial


class Decision(Enum):
    """A policy's answer."""

    CONTINUE = "continue"
    PAUSE = "pause"
    STOP = "stop"


class Policy(Protocol):
    """What a runner asks of a policy. There is no need to inherit from this.

    A policy that pauses trials may also have ``choose(paused)``. The runner calls it with the
    trials that the policy paused, once no other trial is left to run. It returns a dict from
    trials to `Decision.CONTINUE` or `Decision.STOP`, or just the trials to resume. The others stay
    paused until the next call. Without ``choose``, paused trials resume in turn.

    Both methods run on the client's event loop, so they must not block or wait for Dask.
    """

    def on_result(self, trial: Trial, result: dict[str, Any]) -> Decision:
        """Judge the result of step number ``len(trial.results)``.

        A step that is replayed after a failure is judged again. `TrialRunner.restore` shows a new
        policy all earlier results, in order, and ignores the answers.
        """
        ...


class _Rung:
    """The costs of the trials that got to one step."""

    def __init__(self) -> None:
        self.costs: dict[int, float] = {}
        #: Those that have a score, best first.
        self.ranking: list[tuple[float, int]] = []

    def enter(self, trial: int, cost: float) -> None:
        if not math.isnan(earlier := self.costs.get(trial, math.nan)):
            del self.ranking[bisect_left(self.ranking, (earlier, trial))]
        self.costs[trial] = cost
        if not math.isnan(cost):
            insort(self.ranking, (cost, trial))

    def passes(self, trial: int, factor: int, *, if_tied: bool) -> bool:
        """Whether the trial is among the best one in ``factor``, rounded up."""
        cost = self.costs.get(trial, math.nan)
        if math.isnan(cost):
            return False
        ahead = bisect_left(self.ranking, (cost, -1 if if_tied else trial))
        return ahead * factor < len(self.costs)


class _Halving:
    """Compares trials after ``min_steps * reduction_factor ** k`` steps."""

    def __init__(self, min_steps: int = 1, reduction_factor: int = 3) -> None:
        self.min_steps = whole_number(min_steps, "min_steps", minimum=1)
        self.reduction_factor = whole_number(reduction_factor, "reduction_factor", minimum=2)
        # By experiment, so that one policy can serve several runners.
        self._rungs: WeakKeyDictionary[Settings, dict[int, _Rung]] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(min_steps={self.min_steps}, "
            f"reduction_factor={self.reduction_factor})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rungs"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rungs=WeakKeyDictionary())

    def _rung_of(self, trial: Trial) -> _Rung:
        rungs = self._rungs.setdefault(trial._settings, {})
        return rungs.setdefault(len(trial.results), _Rung())

    def _enter(self, trial: Trial, result: dict[str, Any]) -> _Rung | None:
        """Record the result if its step is a rung."""
        step = self.min_steps
        while step < len(trial.results):
            step *= self.reduction_factor
        if step != len(trial.results):
            return None
        rung = self._rung_of(trial)
        rung.enter(trial.id, trial._settings.cost(result))
        return rung


class ASHA(_Halving):
    """Asynchronous successive halving: stops weak trials early, and never makes one wait.

    At each rung, a trial goes on if it is among the best of those that have got there so far.

    Parameters
    ----------
    min_steps : int
        The first rung. No trial is stopped before it.
    reduction_factor : int
        One in this many trials passes a rung, and each rung is this many times the last.
    """

    def on_result(self, trial: Trial, result: dict[str, Any]) -> Decision:
        rung = self._enter(trial, result)
        if rung is None or rung.passes(trial.id, self.reduction_factor, if_tied=True):
            return Decision.CONTINUE
        return Decision.STOP


class SuccessiveHalving(_Halving):
    """Synchronous successive halving: pauses every trial at each rung, then resumes the best.

    The outcome does not depend on which trial is faster. It needs a trainable with ``save`` and
    ``load``, and a search that ends. Of trials that tie, the older goes on.

    Parameters
    ----------
    min_steps : int
        The first rung. No trial is stopped before it.
    reduction_factor : int
        One in this many trials passes a rung, and each rung is this many times the last.
    """

    def on_result(self, trial: Trial, result: dict[str, Any]) -> Decision:
        return Decision.CONTINUE if self._enter(trial, result) is None else Decision.PAUSE

    def choose(self, paused: Sequence[Trial]) -> Mapping[Trial, Decision]:
        # Trials that are ahead, as after a restore, wait for the others to catch up.
        lowest = min((len(trial.results) for trial in paused), default=0)
        return {
            trial: Decision.CONTINUE
            if self._rung_of(trial).passes(trial.id, self.reduction_factor, if_tied=False)
            else Decision.STOP
            for trial in paused
            if len(trial.results) == lowest
        }
