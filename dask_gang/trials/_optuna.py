"""Search through Optuna's ask and tell."""

from __future__ import annotations

import math
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dask_gang.trials._extras import require
from dask_gang.trials._optuna_study import Study, is_feasible
from dask_gang.trials._states import ERROR, FINAL
from dask_gang.trials._trial import Origin, Settings, TrialState

if TYPE_CHECKING:
    import optuna

#: The user attribute that ties an Optuna trial to one of ours: "<experiment>/<random>".
_KEY = "dask_gang"


class OptunaSearch:
    """Takes configurations from an Optuna study, and tells it how their trials end.

    A trial that ran to its end is complete, one that was stopped is pruned, and one that ended
    in an error or without a score has failed. The study's pruner is not used: pass a policy.
    A trial that breaks a constraint is never the best. A sampler that runs out ends the search.

    Parameters
    ----------
    study : optuna.Study
        With one direction, which must agree with the runner's ``mode``.
    space : dict or callable
        A dict of ``optuna.distributions``, in which any other value is a constant. Or a function
        that takes an ``optuna.Trial``, calls its ``suggest_*`` methods and returns the
        configuration, or None to use the suggested values as they are.

    Notes
    -----
    Constraints come from ``set_constraint`` or from a sampler's ``constraints_func``.
    """

    def __init__(
        self,
        study: optuna.Study,
        space: Mapping[str, Any] | Callable[[optuna.Trial], Mapping[str, Any] | None],
    ) -> None:
        if not isinstance(study, require("optuna", "OptunaSearch").Study):
            raise TypeError(f"study must come from optuna.create_study(), not {study!r}")
        if len(study.directions) != 1:
            raise ValueError("study must have one direction, because a runner has one metric")
        if not (isinstance(space, Mapping) or callable(space)):
            raise TypeError(
                "space must be a dict of optuna.distributions or a function of an optuna.Trial, "
                f"not {space!r}"
            )
        self.study = study
        self.space = space

    def __repr__(self) -> str:
        return f"<OptunaSearch of the study {self.study.study_name!r}>"


def check_study(search: OptunaSearch, settings: Settings, policy_waits_for_all: bool) -> None:
    direction = search.study.direction.name.lower()
    if not direction.startswith(settings.mode):
        raise ValueError(
            f"mode is {settings.mode!r}, but the study is to {direction}. "
            f"Use optuna.create_study(direction='{settings.mode}imize')."
        )
    if settings.num_trials is None and policy_waits_for_all:
        raise ValueError("the policy waits for all trials, so an OptunaSearch needs num_trials")
    if settings.num_trials is None and settings.time_budget is None:
        raise ValueError("an OptunaSearch may never run out, so it needs num_trials or time_budget")


class OptunaSource:
    """One runner's use of an `OptunaSearch`. Its methods are called in order, on one thread."""

    def __init__(self, search: OptunaSearch, experiment: str, earlier: list[TrialState]) -> None:
        #: The ended trials that the study was told of, each with whether it is feasible.
        self.judged: deque[tuple[TrialState, bool]] = deque()
        self._states = require("optuna", "OptunaSearch").trial.TrialState
        self._raw = search.study
        self._prefix = prefix = f"{experiment}/"
        self._study = Study(
            search.study,
            search.space,
            lambda known: str(known.user_attrs.get(_KEY)).startswith(prefix),
        )
        self._earlier = earlier
        #: The study's trials that have not been told their result yet, by key.
        self._open: dict[str, optuna.Trial] = {}
        #: For each finished trial of the study, by key, whether it is feasible.
        self._told: dict[str, bool] = {}
        #: Trials of the study that were asked for before a restore, but never reached the journal.
        self._orphans: list[optuna.Trial] = []

    def catch_up(self) -> None:
        """Bring the study into line with the trials that were drawn before a restore."""
        ours = {_key_of(trial): trial for trial in self._earlier if trial.origin}
        known = self._known()
        # Unfinished trials are added too, and in order, so that the sampler does not repeat them.
        for number, (key, trial) in enumerate(ours.items()):
            if key not in known and trial.origin:
                self._study.add(trial.origin, {_KEY: key}, number)
        journalled = {trial.origin["key"] for trial in ours.values() if trial.origin}
        for key, frozen in self._known().items():
            if frozen.state.is_finished():
                self._told[key] = is_feasible(frozen)
            elif key in ours:
                self._open[key] = self._study.reopen(frozen)
            elif key.partition("+")[0] in journalled:  # The trial has since been reopened.
                self._study.tell(self._study.reopen(frozen), None, self._states.FAIL)
            else:
                self._orphans.append(self._study.reopen(frozen))
        for trial in ours.values():
            if trial.status in FINAL and not trial.is_set_aside:
                self.tell(trial)
        if ours:
            # With its seed, a new sampler would suggest the first configurations again.
            self._raw.sampler.reseed_rng()

    def ask(self) -> tuple[object, Origin] | None:
        if (asked := self._orphans.pop() if self._orphans else self._study.ask()) is None:
            return None
        key = self._prefix + uuid.uuid4().hex[:12]
        asked.set_user_attr(_KEY, key)
        try:
            config = self._study.suggest(asked)
        except BaseException:
            self._study.tell(asked, None, self._states.FAIL)
            raise
        self._open[key] = asked
        return config, self._study.origin(key, asked)

    def tell(self, trial: TrialState) -> None:
        key = _key_of(trial)
        if (asked := self._open.pop(key, None)) is not None:
            if trial.status is ERROR or math.isnan(trial.score):
                self._study.tell(asked, None, self._states.FAIL)
            elif trial.verdict == "done":
                self._study.tell(asked, trial.score, self._states.COMPLETE)
            else:
                # Samplers rank pruned trials by how far they got, and then by their last report.
                asked.report(trial.score, len(trial.results))
                self._study.tell(asked, None, self._states.PRUNED)
            self._told[key] = is_feasible(self._study.frozen(asked))
        self.judged.append((trial, self._told.get(key, trial.is_feasible)))

    def _known(self) -> dict[str, optuna.trial.FrozenTrial]:
        keyed = ((str(t.user_attrs.get(_KEY)), t) for t in self._raw.get_trials(deepcopy=False))
        return {key: frozen for key, frozen in keyed if key.startswith(self._prefix)}


def _key_of(trial: TrialState) -> str:
    """The key that ties a trial to the study's trial.

    Optuna cannot change a finished trial, so a trial that is reopened gets a new key.
    """
    assert trial.origin is not None
    return trial.origin["key"] + (f"+{trial.reopened}" if trial.reopened else "")
