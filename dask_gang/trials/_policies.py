"""Policies decide which trials are worth more steps.

A *rung* is a step at which a policy compares trials. A *cost* is a score, signed so that lower is
better.
"""

from __future__ import annotations

import math
import reprlib
import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from dask_gang._arguments import whole_number
from dask_gang._errors import GangError
from dask_gang._text import plural
from dask_gang.trials._trainable import Objective, lacks_checkpoints
from dask_gang.trials._trial import Settings, Trial, TrialState, Verdict


class Decision(Enum):
    """A policy's answer."""

    CONTINUE = "continue"
    PAUSE = "pause"
    STOP = "stop"


class Inherit(NamedTuple):
    """An answer of ``choose``: go on from the checkpoint of ``parent``, with ``config``."""

    parent: Trial
    config: dict[str, Any]


class Policy(Protocol):
    """What a runner asks of a policy. There is no need to inherit from this.

    A policy that pauses trials may also have ``choose(paused)``. The runner calls it with the
    trials that the policy paused, once no other trial is left to run. It returns a dict from
    trials to `Decision.CONTINUE` or `Decision.STOP`, or just the trials to resume. The others stay
    paused until the next call. Without ``choose``, paused trials resume in turn.

    Both methods run on the client's event loop, so they must not block or wait for Dask. They may
    call `TrialRunner.add_trial`.
    """

    def on_result(self, trial: Trial, result: dict[str, Any]) -> Decision:
        """Decide on the result of step number ``len(trial.results)``.

        A step that is replayed after a failure is shown again. `TrialRunner.restore` shows a new
        policy all earlier results, in order, and ignores the answers.
        """
        ...


class CheckedPolicy:
    """Calls the user's policy, if there is one, and checks its answers."""

    def __init__(self, policy: Any, trainable: Objective) -> None:
        self.exists = policy is not None
        self.chooses = hasattr(policy, "choose")
        #: The id of the thread that is inside one of the policy's methods, or None.
        self.running_on: int | None = None
        self._policy = policy
        self._name = type(policy).__name__
        self._lack = lacks_checkpoints(trainable)
        is_policy = not isinstance(policy, type) and callable(getattr(policy, "on_result", None))
        if policy is not None and not is_policy:
            raise TypeError(
                f"policy must be an object with an on_result method, such as ASHA(), not {policy!r}"
            )
        if self.chooses and self._lack:
            raise TypeError(f"{self._name} pauses trials, but {self._lack}")

    def verdict(self, trial: TrialState, result: dict[str, Any]) -> Verdict:
        decision = Decision.CONTINUE
        if self._policy is not None:
            decision = self._checked(
                self._ask(self._policy.on_result, trial.view, result), "on_result"
            )
        if result.get("done") or len(trial.results) >= (trial.settings.max_steps or math.inf):
            return "done"
        if len(trial.results) <= trial.passed:
            return "continue"
        if decision is Decision.PAUSE and self._lack:
            raise TypeError(f"{self._name} asked to pause trial {trial.id}, but {self._lack}")
        return decision.value

    def choose(
        self, paused: list[TrialState], trials: list[TrialState]
    ) -> dict[TrialState, Decision | Inherit]:
        """Ask the policy which paused trials to resume or stop.

        The policy must name at least one, or add a trial to ``trials``, or the runner would hang.
        """
        before, known = len(trials), {trial.view: trial for trial in paused}
        answer = self._ask(self._policy.choose, list(known)) or ()
        if isinstance(answer, Trial):
            answer = [answer]
        if not isinstance(answer, Mapping):
            try:
                answer = dict(a if isinstance(a, tuple) else (a, Decision.CONTINUE) for a in answer)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"{self._name}.choose() must return a dict from trials to Decision.CONTINUE or "
                    f"Decision.STOP, or a list of the trials to resume, not {reprlib.repr(answer)}"
                ) from error
        decisions = {}
        for trial, decision in answer.items():
            if trial not in known:
                raise ValueError(
                    f"{self._name}.choose() named {trial!r}, which is none of the paused trials "
                    "that it was given"
                )
            if isinstance(decision, Inherit) or self._checked(decision, "choose") != Decision.PAUSE:
                decisions[known[trial]] = decision
        if not decisions and len(trials) == before:
            raise GangError(
                f"{self._name}.choose() resumed and stopped none of its "
                f"{plural(len(known), 'paused trial')}, and no other trial is left to run"
            )
        return decisions

    def _ask(self, method: Callable[..., Any], *args: object) -> Any:
        self.running_on = threading.get_ident()
        try:
            return method(*args)
        finally:
            self.running_on = None

    def _checked(self, decision: object, method: str) -> Decision:
        if not isinstance(decision, Decision):
            raise TypeError(
                f"{self._name}.{method}() must answer Decision.CONTINUE, Decision.PAUSE or "
                f"Decision.STOP, not {decision!r}"
            )
        return decision


class _Rung:
    """The costs of the trials that got to one step."""

    def __init__(self) -> None:
        self.costs: dict[int, float] = {}
        #: The ``(cost, id)`` of each trial that has a score, best first.
        self.ranking: list[tuple[float, int]] = []

    def enter(self, trial: int, cost: float) -> None:
        if not math.isnan(earlier := self.costs.get(trial, math.nan)):
            del self.ranking[bisect_left(self.ranking, (earlier, trial))]
        self.costs[trial] = cost
        if not math.isnan(cost):
            insort(self.ranking, (cost, trial))

    def passes(self, trial: int, factor: int, *, if_tied: bool) -> bool:
        """Whether the trial is in the best ``1 / factor`` of the rung, rounded up.

        With ``if_tied``, trials of equal cost all pass. Otherwise the lower id goes first.
        """
        cost = self.costs.get(trial, math.nan)
        if math.isnan(cost):
            return False
        ahead = bisect_left(self.ranking, (cost, -1 if if_tied else trial))
        return ahead * factor < len(self.costs)


class Rungs:
    """A policy that compares the trials that have got to the same step."""

    def __init__(self) -> None:
        # The rungs are kept by experiment, so that one policy can serve several runners.
        self._rungs: WeakKeyDictionary[Settings, dict[int, _Rung]] = WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rungs"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rungs=WeakKeyDictionary())

    def _rung_of(self, trial: Trial) -> _Rung:
        rungs = self._rungs.setdefault(TrialState.of(trial).settings, {})
        return rungs.setdefault(len(trial.results), _Rung())

    def _record(self, trial: Trial, result: dict[str, Any]) -> _Rung:
        rung = self._rung_of(trial)
        rung.enter(trial.id, TrialState.of(trial).settings.cost(result))
        return rung


class _Halving(Rungs):
    """Compares trials after ``min_steps * reduction_factor ** k`` steps."""

    def __init__(self, min_steps: int = 1, reduction_factor: int = 3) -> None:
        super().__init__()
        self.min_steps = whole_number(min_steps, "min_steps", minimum=1)
        self.reduction_factor = whole_number(reduction_factor, "reduction_factor", minimum=2)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(min_steps={self.min_steps}, "
            f"reduction_factor={self.reduction_factor})"
        )

    def _enter(self, trial: Trial, result: dict[str, Any]) -> _Rung | None:
        """If the result's step is a rung, record the result there and return the rung."""
        step = self.min_steps
        while step < len(trial.results):
            step *= self.reduction_factor
        return self._record(trial, result) if step == len(trial.results) else None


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
