"""A trial, and the settings that all trials of an experiment share."""

from __future__ import annotations

import math
import pickle
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from dask_gang._arguments import duration, resource_amounts, whole_number
from dask_gang._errors import GangError
from dask_gang._reports import values
from dask_gang._reports.values import plain
from dask_gang._spec import GangSpec, check_spec
from dask_gang._storage.checkpoints import Checkpoint, Checkpoints
from dask_gang._text import plural, printable
from dask_gang.trials._states import PAUSED, PENDING, SCHEDULED, TrialStatus

#: What a trial's last result calls for: the policy's decision, or "done" after a last step.
Verdict = Literal["continue", "pause", "stop", "done"]

CONFIGURATION = "the configuration"


class Origin(TypedDict, total=False):
    """What an Optuna study needs to know a trial again. It is empty for any other search."""

    key: str
    params: dict[str, Any]
    distributions: dict[str, str | None]
    user_attrs: dict[Any, Any]
    system_attrs: dict[str, Any]
    feasible: bool


class Inheritance(NamedTuple):
    """After ``step``, a trial took the checkpoint of ``parent`` and went on with ``config``."""

    step: int
    parent: int
    config: dict[str, Any]


class Shape(NamedTuple):
    """What a trial needs. Trials of one shape can take over each other's workers."""

    workers: int
    resources: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, workers: int, resources: Mapping[str, float]) -> Shape:
        return cls(workers, tuple(sorted(resources.items())))

    def __str__(self) -> str:
        amounts = ", ".join(f"{printable(name)}={amount:g}" for name, amount in self.resources)
        return plural(self.workers, "worker") + (f" with {amounts}" if amounts else "")


@dataclass(eq=False)
class Settings:
    """The arguments of a runner that its journal keeps, checked."""

    metric: str
    mode: str
    max_steps: int | None
    num_trials: int | None
    workers_per_trial: int
    resources: dict[str, float]
    reuse_actors: bool
    max_resource_requests: int | None
    checkpoint_every: int | None
    max_failures: int
    # The defaults of the following serve the journals and pickles that were made without them.
    time_budget: float | None = None
    keep_best: int = 1
    best_of: str = "all"
    max_concurrent: int | None = None
    #: The other options of each trial's gang.
    reserve: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise TypeError(f"metric must be a key of the results, not {self.metric!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if self.best_of not in ("all", "finished"):
            raise ValueError(f"best_of must be 'all' or 'finished', not {self.best_of!r}")
        if not isinstance(self.reuse_actors, bool):
            raise TypeError(f"reuse_actors must be True or False, not {self.reuse_actors!r}")
        for name, minimum in (
            ("max_steps", 1),
            ("num_trials", 0),
            ("max_resource_requests", 1),
            ("checkpoint_every", 1),
            ("max_concurrent", 1),
        ):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(value, name, minimum=minimum))
        self.workers_per_trial = whole_number(
            self.workers_per_trial, "workers_per_trial", minimum=1
        )
        self.max_failures = whole_number(self.max_failures, "max_failures", minimum=0)
        self.keep_best = whole_number(self.keep_best, "keep_best", minimum=0)
        self.time_budget = duration(self.time_budget, "time_budget")
        self.resources = resource_amounts(self.resources)

    @property
    def shape(self) -> Shape:
        return Shape.of(self.workers_per_trial, self.resources)

    def spec(self, shape: Shape) -> GangSpec:
        """That of the gang of a trial."""
        needs = {"size": shape.workers, "resources": dict(shape.resources) or None}
        return check_spec({**(self.reserve or {}), **needs})

    @property
    def is_preemptible(self) -> bool:
        return bool(self.reserve and self.reserve.get("preemptible"))

    def score(self, result: Mapping[str, Any]) -> float:
        """The metric of a result: NaN if it is missing or no number."""
        return values.score(result, self.metric)

    def cost(self, result: Mapping[str, Any]) -> float:
        """The score, with its sign chosen so that lower is better."""
        return self.score(result) if self.mode == "min" else -self.score(result)

    def flaw(self, result: Mapping[str, Any]) -> str | None:
        """Why a result has no score, if it has none."""
        if not math.isnan(self.score(result)):
            return None
        if (value := values.find(result, self.metric)) is values.MISSING:
            return "missing"
        return "NaN" if str(plain(value)).lower() == "nan" else "not a number"


class Trial:
    """One configuration and what became of it. A runner makes it and keeps it up to date.

    Attributes
    ----------
    id : int
        Its place in ``runner.trials``.
    config : dict
    results : list of dict
        What each step returned.
    error : Exception or None
        What ended a trial whose status is ``"ERROR"``.
    failures : int
        How often it has failed, restarts included.
    lineage : tuple
        For each time that `PBT` had it take over from another trial: after which ``step``, the id
        of that ``parent``, and the new ``config``.
    """

    # These are set here, so that trials that were pickled without them have them too.
    lineage: tuple[Inheritance, ...] = ()
    #: The journal beside which its checkpoint lies, unless that is in memory.
    _journal: Path | None = None
    #: Whether it meets Optuna's constraints, and whether the study has had its last word on that.
    _is_feasible = True
    _is_judged = True
    #: Whether it was the time budget that stopped it.
    _is_cut = False
    #: Whether it cannot run here, which the journal does not know.
    _is_set_aside = False
    #: Whether its function has returned.
    _has_returned = False
    #: It was let go on after this many steps, so the policy has no say when those are replayed.
    _passed = 0
    #: How often a restore has made it run again, and how many failures came before the last time.
    _reopened = 0
    _forgiven = 0

    def __init__(
        self,
        id: int,
        config: dict[str, Any],
        shape: Shape,
        settings: Settings,
        origin: Origin | None,
    ) -> None:
        self.id = id
        self.config = config
        self.results: list[dict[str, Any]] = []
        self.error: BaseException | None = None
        self.failures = 0
        self._status = PENDING
        self._shape = shape
        self._settings = settings
        self._checkpoint: Checkpoint | None = None
        self._verdict: Verdict = "continue"
        #: Whether it was the user who paused it, so that only the user may resume it.
        self._held = False
        #: This is None for a trial that the user added.
        self._origin = origin
        if origin:
            self._is_feasible, self._is_judged = origin.get("feasible", True), False
        #: What could not be loaded from the journal, by the part of the trial that holds it.
        self._lacks: dict[str, str] = {}

    @property
    def status(self) -> TrialStatus:
        """Equal to one of the names in `TrialStatus`, such as ``"RUNNING"``."""
        return self._status

    @property
    def score(self) -> float:
        """The metric in the last result, or NaN if there is none."""
        return self._settings.score(self.results[-1]) if self.results else math.nan

    @property
    def checkpoint(self) -> Any:
        """A copy of its latest state, or None. Of ended trials, the ``keep_best`` best have one.

        That is what ``save()`` gave after the last step, or the last that a function reported.
        """
        while (saved := self._checkpoint) is not None:
            try:
                data = Checkpoints(self._journal).read_file(saved) if saved.file else saved.data
            except GangError:
                if self._checkpoint is saved:  # Otherwise the runner has just replaced it.
                    raise
            else:
                return pickle.loads(data)
        return None

    def __repr__(self) -> str:
        facts = [str(self._status), plural(len(self.results), "step")]
        if self.results:
            facts.append(f"{printable(self._settings.metric)}={self.score:.6g}")
        return f"<Trial {self.id}: {', '.join(facts)}, {printable(reprlib.repr(self.config))}>"

    @property
    def _saved_steps(self) -> int:
        return 0 if self._checkpoint is None else self._checkpoint.step

    @property
    def _over(self) -> bool:
        """Whether its last result leaves nothing to run."""
        return self._verdict in ("stop", "done")

    @property
    def _has_just_inherited(self) -> bool:
        """Whether its configuration and checkpoint are newer than its last result."""
        return bool(self.lineage) and self.lineage[-1].step == len(self.results)

    def _note_result(self, step: int, result: dict[str, Any], verdict: Verdict) -> None:
        self.results[step - 1 :], self._verdict = [result], verdict
        if step == 1:
            self.lineage = ()  # It has started afresh, and so has nothing of its parents' states.

    def _note_move(self, status: TrialStatus, cut: bool) -> None:
        """Remember what a move says beyond its status, before the trial takes that."""
        self._is_cut = cut
        if self._status is PAUSED and status is SCHEDULED:
            self._passed = len(self.results)

    def _reopen(self) -> TrialStatus:
        """Forget how it ended, and return the status from which it runs again."""
        waits_for_policy = self._is_cut and self._verdict == "pause"
        if self._verdict == "done":
            self._passed = len(self.results)
        if self._over:
            self._verdict = "continue"
        self._reopened += 1
        self._is_cut, self._is_judged = False, not self._origin
        self.error, self._forgiven = None, self.failures
        return PAUSED if waits_for_policy and self._passed < len(self.results) else SCHEDULED
