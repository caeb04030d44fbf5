"""Turns results and a policy's answers into verdicts, and checks both on the way."""

from __future__ import annotations

import reprlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from dask_gang._errors import GangError
from dask_gang._text import listing, plural
from dask_gang.trials._ledger import Ledger
from dask_gang.trials._policies import Decision, Policy
from dask_gang.trials._trainable import Trainable, lacks_checkpoints
from dask_gang.trials._trial import Trial


def check_policy(policy: Any, trainable: type[Trainable]) -> None:
    if policy is None:
        return
    if isinstance(policy, type) or not callable(getattr(policy, "on_result", None)):
        raise TypeError(
            f"policy must be an object with an on_result method, such as ASHA(), not {policy!r}"
        )
    if hasattr(policy, "choose") and (lack := lacks_checkpoints(trainable)):
        raise TypeError(f"{type(policy).__name__} pauses trials, but {lack}")


class Judge:
    def __init__(self, policy: Policy | None, trainable: type[Trainable], ledger: Ledger) -> None:
        self.chooses = hasattr(policy, "choose")
        #: The thread on which the policy is running, if it is.
        self.deciding_on: int | None = None
        self._policy: Any = policy
        self._name = type(policy).__name__
        self._lack = lacks_checkpoints(trainable)
        self._ledger = ledger

    def verdict(self, trial: Trial, result: dict[str, Any]) -> str:
        """What the last result calls for: "continue", "pause", "stop" or "done"."""
        settings, step = self._ledger.settings, len(trial.results)
        if flaw := settings.flaw(result):
            keys = f" (it has {listing(result, 10) or 'no keys'})" if flaw == "missing" else ""
            self._ledger.notice(
                f"metric {flaw}",
                f"The metric {settings.metric!r} is {flaw} in the result of trial {trial.id}, "
                f"step {step}{keys}. A trial that ends on such a result is never the best.",
            )
        decision = Decision.CONTINUE
        if self._policy is not None:
            decision = self._checked(self._ask(self._policy.on_result, trial, result), "on_result")
        if result.get("done") or step == settings.max_steps:
            return "done"
        if decision is Decision.PAUSE and self._lack:
            raise TypeError(f"{self._name} asked to pause trial {trial.id}, but {self._lack}")
        return str(decision.value)

    def choose(self, paused: list[Trial]) -> dict[Trial, Decision]:
        """Which of the trials to resume and which to stop: at least one, unless it adds trials."""
        before = len(self._ledger.trials)
        answer = self._ask(self._policy.choose, list(paused)) or ()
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
        known = set(paused)
        decisions = {}
        for trial, decision in answer.items():
            if trial not in known:
                raise ValueError(
                    f"{self._name}.choose() named {trial!r}, which is none of the paused trials "
                    "that it was given"
                )
            if self._checked(decision, "choose") is not Decision.PAUSE:
                decisions[trial] = decision
        if not decisions and len(self._ledger.trials) == before:
            raise GangError(
                f"{self._name}.choose() resumed and stopped none of its "
                f"{plural(len(paused), 'paused trial')}, and no other trial is left to run"
            )
        return decisions

    def _ask(self, method: Callable[..., Any], *args: Any) -> Any:
        self.deciding_on = threading.get_ident()
        try:
            return method(*args)
        finally:
            self.deciding_on = None

    def _checked(self, decision: Any, method: str) -> Decision:
        if not isinstance(decision, Decision):
            raise TypeError(
                f"{self._name}.{method}() must answer Decision.CONTINUE, Decision.PAUSE or "
                f"Decision.STOP, not {decision!r}"
            )
        return decision
