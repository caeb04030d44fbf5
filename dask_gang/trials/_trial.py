"""A trial's state, the users' view of it, and the settings that all trials share."""

from __future__ import annotations

import math
import pickle
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from dask_gang._arguments import duration, flag, resource_amounts, whole_number
from dask_gang._errors import GangError, TimeLimitError, WorkerLostError
from dask_gang._reports import values
from dask_gang._reports.values import plain
from dask_gang._spec import GangSpec, check_spec
from dask_gang._storage.checkpoints import Checkpoint
from dask_gang._storage.store import CheckpointStore
from dask_gang._text import plural, printable
from dask_gang.trials._snapshots import snapshot
from dask_gang.trials._states import (
    ERROR,
    FINAL,
    PAUSED,
    PENDING,
    RUNNING,
    SCHEDULED,
    TrialStatus,
    after,
)

#: What a trial's last result calls for: the policy's decision, or "done" after a last step.
Verdict = Literal["continue", "pause", "stop", "done"]

CONFIGURATION = "the configuration"


class Origin(TypedDict, total=False):
    """What rebuilds a trial in an Optuna study. It is empty for a trial of any other search."""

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
    """The size and resources of a trial's gang. Trials of one shape can take over a gang."""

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
    # Older journals and pickles lack the following fields, and get their defaults.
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
        self.reuse_actors = flag(self.reuse_actors, "reuse_actors")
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
        """The options of the gang for a trial of this shape."""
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


class TrialState:
    """All that is known of one trial. A runner and a journal's replay make the same calls on it."""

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
        #: The configuration before `PBT` changed it.
        self.first_config = config
        self.shape = shape
        self.settings = settings
        #: None for a trial from `TrialRunner.add_trial`.
        self.origin = origin
        self.view = Trial(self)
        self.status = PENDING
        self.results: list[dict[str, Any]] = []
        self.verdict: Verdict = "continue"
        self.error: BaseException | None = None
        self.failures = 0
        self.lineage: tuple[Inheritance, ...] = ()
        self.checkpoint: Checkpoint | None = None
        #: The store of the checkpoint. A pickle keeps only its path or URL, without credentials.
        self.store: CheckpointStore | str | None = None
        #: Whether the user has paused the trial, in which case only the user may resume it.
        self.held = False
        #: Whether the trial meets Optuna's constraints, and whether that is final. It becomes final
        #: when the study is told of the trial's end.
        self.is_feasible, self.is_judged = (origin or {}).get("feasible", True), not origin
        #: Whether the time budget has stopped the trial.
        self.is_cut = False
        #: Whether the trial is in ERROR only because its configuration does not unpickle in this
        #: process. The journal has no record of that.
        self.is_set_aside = False
        #: Whether the trial's function has returned.
        self.has_returned = False
        #: The last step after which the trial was resumed or extended. If steps up to this one are
        #: replayed, the policy's decisions on them are ignored.
        self.passed = 0
        #: How often a restore has reopened the trial, and how many failures came before the last
        #: reopening. Those no longer count against ``max_failures``.
        self.reopened = self.forgiven = 0
        #: What could not be loaded from the journal, by the part of the trial that holds it.
        self.lacks: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        store = self.store
        if isinstance(store, CheckpointStore):
            store = None if store.in_memory else str(store.folder or store)
        return {**vars(self), "store": store}

    @staticmethod
    def of(trial: Trial) -> TrialState:
        return trial._state

    @property
    def score(self) -> float:
        return self.settings.score(self.results[-1]) if self.results else math.nan

    @property
    def saved_steps(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint.step

    @property
    def retries_left(self) -> int:
        return self.settings.max_failures - (self.failures - self.forgiven)

    @property
    def is_over(self) -> bool:
        """Whether the verdict on the last result ends the trial."""
        return self.verdict in ("stop", "done")

    @property
    def was_lost(self) -> bool:
        """Whether a lost worker has ended the trial, which a closing cluster may also cause."""
        return isinstance(self.error, WorkerLostError)

    @property
    def was_cut_short(self) -> bool:
        """Whether the time budget or a time limit has ended the trial, which may go on later."""
        return self.is_cut or isinstance(self.error, TimeLimitError)

    @property
    def has_just_inherited(self) -> bool:
        """Whether `PBT` has replaced the configuration and checkpoint since the last result."""
        return bool(self.lineage) and self.lineage[-1].step == len(self.results)

    def goes_on(self, max_steps: int | None, retry_errors: bool) -> bool:
        """Whether a restore with time left and these arguments runs this ended trial again."""
        if CONFIGURATION in self.lacks or self.status not in FINAL:
            return False
        if self.status is ERROR:
            return retry_errors
        if self.verdict != "done":
            return self.is_cut
        has_ended_itself = self.has_returned or self.results[-1].get("done")
        return not has_ended_itself and len(self.results) < (max_steps or 0)

    def load_checkpoint(self) -> Any:
        while (saved := self.checkpoint) is not None:
            store = (
                self.store
                if isinstance(self.store, CheckpointStore)
                else CheckpointStore(self.store)
            )
            try:
                data = store.read(saved.blob)
            except GangError:
                if self.checkpoint is saved:  # Otherwise the runner has just replaced it.
                    raise
            else:
                return pickle.loads(data)
        return None

    # The changes of which the journal has a record

    def move(self, status: TrialStatus, held: bool = False, cut: bool = False) -> None:
        if self.status is PAUSED and status is SCHEDULED:
            self.passed = len(self.results)
        self.status, self.held, self.is_cut = status, held, cut

    def add_result(self, step: int, result: dict[str, Any], verdict: Verdict) -> None:
        self.results[step - 1 :], self.verdict = [result], verdict
        if step == 1:
            self.lineage = ()  # A trial that starts afresh has nothing of its parents' states.

    def add_return(self, step: int) -> None:
        self.results[step:], self.verdict, self.has_returned = [], "done", True

    def add_failure(self, status: TrialStatus, error: BaseException | None) -> None:
        """Count a failure. ``error`` is None unless the failure ends the trial."""
        self.failures += 1
        self.error, self.status, self.held = error, status, status is PAUSED

    def judge(self, is_feasible: bool) -> None:
        self.is_feasible, self.is_judged = is_feasible, True

    def inherit(self, parent: int, config: dict[str, Any]) -> None:
        self.config = config
        self.lineage += (Inheritance(len(self.results), parent, snapshot(config)),)

    def reopen(self) -> None:
        """Forget how the trial ended, so that it runs again."""
        waits_for_policy = self.is_cut and self.verdict == "pause"
        if self.verdict == "done":
            self.passed = len(self.results)
        if self.is_over:
            self.verdict = "continue"
        self.reopened += 1
        self.is_cut, self.is_judged, self.held = False, not self.origin, False
        self.error, self.forgiven = None, self.failures
        self.status = PAUSED if waits_for_policy and self.passed < len(self.results) else SCHEDULED

    # The changes that have no record, because each reader of the journal makes them itself

    def send_back(self) -> bool:
        """Requeue the trial to go on from its checkpoint, or end it if nothing is left to run.

        Return whether its status has changed.
        """
        is_behind = self.status is RUNNING or self.saved_steps < len(self.results)
        if self.held or not (self.is_over or is_behind):
            return False
        self.status = after("stop" if self.is_over else "restart", self.status, self.id)
        return True

    def set_aside(self, why: BaseException) -> None:
        self.status, self.is_set_aside, self.error = ERROR, True, why


class Trial:
    """One configuration and what became of it. A runner makes it and keeps it up to date."""

    def __init__(self, state: TrialState) -> None:
        self._state = state

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "_state" in stored:
            return vars(self).update(stored)
        # Up to release 0.2.0 a trial had the fields of its state itself, most with an underscore.
        old = {name.removeprefix("_"): value for name, value in stored.items()}
        self._state = TrialState(*(old[n] for n in ("id", "config", "shape", "settings", "origin")))
        journal = old.pop("journal", None)
        vars(self._state).update(old, view=self, store=journal and str(journal.parent))

    @property
    def id(self) -> int:
        """The trial's place in ``runner.trials``."""
        return self._state.id

    @property
    def config(self) -> dict[str, Any]:
        """The trial's configuration, or under `PBT` its latest."""
        return self._state.config

    @property
    def results(self) -> list[dict[str, Any]]:
        """What each step returned."""
        return self._state.results

    @property
    def error(self) -> BaseException | None:
        """The exception that ended a trial whose status is ``"ERROR"``."""
        return self._state.error

    @property
    def failures(self) -> int:
        """How often the trial has failed, including the failures after which it restarted."""
        return self._state.failures

    @property
    def lineage(self) -> tuple[Inheritance, ...]:
        """The ``step``, ``parent`` and ``config`` of each takeover from another trial by `PBT`."""
        return self._state.lineage

    @property
    def status(self) -> TrialStatus:
        """Equal to one of the names in `TrialStatus`, such as ``"RUNNING"``."""
        return self._state.status

    @property
    def score(self) -> float:
        """The metric in the last result, or NaN if there is none."""
        return self._state.score

    @property
    def checkpoint(self) -> Any:
        """A copy of the latest state, or None. Of ended trials, the ``keep_best`` best have one.

        The state is what ``save()`` gave after the last step, or the last checkpoint that a
        function reported, or the last booster of its ``ReportCallback``.
        """
        return self._state.load_checkpoint()

    def __repr__(self) -> str:
        facts = [str(self.status), plural(len(self.results), "step")]
        if self.results:
            facts.append(f"{printable(self._state.settings.metric)}={self.score:.6g}")
        return f"<Trial {self.id}: {', '.join(facts)}, {printable(reprlib.repr(self.config))}>"
