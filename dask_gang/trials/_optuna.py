"""Search through Optuna's ask and tell."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dask_gang.trials._extras import require
from dask_gang.trials._states import ERROR, FINAL
from dask_gang.trials._trial import Origin, Settings, Trial

if TYPE_CHECKING:
    import optuna

#: The user attribute that ties an Optuna trial to one of ours: "<experiment>/<random>".
_KEY = "dask_gang"


class OptunaSearch:
    """Takes configurations from an Optuna study, and tells it how their trials end.

    A trial that ran to its end is complete, one that was stopped is pruned, and one that ended
    in an error or without a score has failed. The study's pruner is not used: pass a policy.

    Parameters
    ----------
    study : optuna.Study
        With one direction, which must agree with the runner's ``mode``.
    space : dict or callable
        A dict of ``optuna.distributions``, in which any other value is a constant. Or a function
        that takes an ``optuna.Trial``, calls its ``suggest_*`` methods and returns the
        configuration, or None to use the suggested values as they are.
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


class OptunaSource:
    """One runner's use of an `OptunaSearch`. Its methods are called in order, on one thread."""

    def __init__(
        self, search: OptunaSearch, experiment: str, settings: Settings, earlier: list[Trial]
    ) -> None:
        direction = search.study.direction.name.lower()
        if not direction.startswith(settings.mode):
            raise ValueError(
                f"mode is {settings.mode!r}, but the study is to {direction}. "
                f"Use optuna.create_study(direction='{settings.mode}imize')."
            )
        if settings.num_trials is None:
            raise ValueError("an OptunaSearch never runs out, so it needs num_trials")
        self._optuna = require("optuna", "OptunaSearch")
        self._states = self._optuna.trial.TrialState
        self._study = search.study
        self._space = search.space
        self._prefix = f"{experiment}/"
        self._earlier = earlier
        #: The study's open trial for each key, or just its number if it was asked elsewhere.
        self._open: dict[str, optuna.Trial | int] = {}
        self._told: set[str] = set()

    def catch_up(self) -> None:
        """Bring the study into line with the trials that were drawn before a restore."""
        ours = {trial._origin["key"]: trial for trial in self._earlier if trial._origin}
        for known in self._study.get_trials(deepcopy=False):
            key = str(known.user_attrs.get(_KEY))
            if not key.startswith(self._prefix):
                continue
            if known.state.is_finished():
                self._told.add(key)
            elif key in ours:
                self._open[key] = known.number
            else:  # It never got as far as the journal.
                self._study.tell(known.number, state=self._states.FAIL)
        for trial in ours.values():
            if trial.status in FINAL:
                self.tell(trial)
        if ours:
            # With its seed, a new sampler would suggest the first configurations again.
            self._study.sampler.reseed_rng()

    def ask(self) -> tuple[object, Origin]:
        space, distributions = self._space, self._optuna.distributions
        entries = space.items() if isinstance(space, Mapping) else ()
        asked = self._study.ask(
            {name: d for name, d in entries if isinstance(d, distributions.BaseDistribution)}
        )
        key = self._prefix + uuid.uuid4().hex[:12]
        asked.set_user_attr(_KEY, key)
        try:
            config = {**space, **asked.params} if isinstance(space, Mapping) else space(asked)
        except BaseException:
            self._study.tell(asked, state=self._states.FAIL)
            raise
        self._open[key] = asked
        to_json = distributions.distribution_to_json
        return asked.params if config is None else config, {
            "key": key,
            "params": asked.params,
            "distributions": {name: to_json(d) for name, d in asked.distributions.items()},
        }

    def tell(self, trial: Trial) -> None:
        assert trial._origin is not None
        origin, key = trial._origin, trial._origin["key"]
        if key in self._told:
            return
        self._told.add(key)
        value, reports = None, {}
        if trial.status is ERROR or math.isnan(trial.score):
            state = self._states.FAIL
        elif trial._verdict == "done":
            state, value = self._states.COMPLETE, trial.score
        else:
            # Samplers rank pruned trials by how far they got, and then by their last report.
            state, reports = self._states.PRUNED, {len(trial.results): trial.score}
        asked = self._open.pop(key, None)
        if asked is None:
            # The study does not know this trial, because the study is new since a restore.
            from_json = self._optuna.distributions.json_to_distribution
            finished = self._optuna.trial.create_trial(
                params=origin["params"],
                distributions={name: from_json(d) for name, d in origin["distributions"].items()},
                user_attrs={_KEY: key},
                state=state,
                value=value,
                intermediate_values=reports,
            )
            self._study.add_trial(finished)
            return
        if not isinstance(asked, int):
            for step, score in reports.items():
                asked.report(score, step)
        try:
            self._study.tell(asked, value, state, skip_if_finished=True)
        except RuntimeError as error:
            # Samplers that have run out call Study.stop, which only Study.optimize allows.
            if "Study.stop" not in str(error):
                raise
