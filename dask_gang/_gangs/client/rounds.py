"""The base of the callbacks for XGBoost and LightGBM, which report each round of a training.

The libraries' Dask interfaces pickle a callback and run its copies on the workers. So pickling a
callback while the trainer holds its turn on the workers opens a `rounds.Relay`, through which the
copies send their rounds back to the original.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from typing_extensions import Self

from dask_gang import _arguments
from dask_gang._errors import GangError
from dask_gang._gangs.worker.rank import Rank
from dask_gang._locks.multilock import TURNS
from dask_gang._reports import rounds
from dask_gang._reports.scores import Score, combine
from dask_gang._runtime.scope import current_block
from dask_gang._trainers.calls import FitCall, current_fit_call


class Reportee(Protocol):
    """A rank or a trial."""

    @property
    def checkpoint(self) -> Any: ...
    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None: ...


class RoundReporter:
    def __init__(
        self,
        to: Reportee | None = None,
        *,
        checkpoint_every: int | None = 10,
        on_report: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        if to is not None and not callable(getattr(to, "report", None)):
            raise TypeError(f"to must be a rank, a trial or None, not {_arguments.shown(to)}")
        if on_report is not None:
            _arguments.function(on_report, "on_report")
        if checkpoint_every is not None:
            checkpoint_every = _arguments.whole_number(
                checkpoint_every, "checkpoint_every", minimum=1
            )
        #: The metrics of each round. A round that is trained again replaces the earlier one.
        self.reports: list[dict[str, Any]] = []
        self._to = to
        self._every = checkpoint_every
        self._on_report = on_report
        self._latest: Any = None
        #: Whether this is a pickled copy. If it was pickled in a turn, `_route` has the ids of its
        #: relay and of that turn.
        self._is_copy = False
        self._route: tuple[str, str] | None = None

    @property
    def checkpoint(self) -> Any:
        """The latest checkpoint, as a booster, or None."""
        return self._latest if self._to is None else self._to.checkpoint

    @property
    def _offer_to_trial(self) -> Callable[..., None] | None:
        """`TrialHandle._offer` if the reports go to a trial. A rank cannot be asked afterwards."""
        return getattr(self._to, "_offer", None)

    def _end_round(
        self, round: int, scores: Sequence[Score], booster: rounds.Offer | None, place: rounds.Place
    ) -> dict[str, Any] | None:
        """Return the round's report, or None if the training has to stop.

        ``booster()`` makes a checkpoint, if the fit has any. A copy's ``scores`` are combined with
        the other workers'.
        """
        is_first = self._to.index == 0 if isinstance(self._to, Rank) else place.rank == 0
        is_due = self._every is not None and (
            round % self._every == 0 or getattr(self._to, "preempted", False)
        )
        offer = booster if is_first else None
        checkpoint = offer() if offer and is_due else None
        if not self._is_copy:
            metrics = {"round": round, **combine([scores])}
            self._report(metrics, self._settled(checkpoint, metrics), offer)
            return metrics
        if self._route is None:
            raise GangError(
                "this ReportCallback is a copy, and cannot reach its original. Make it in the "
                "process that trains or, for a Dask fit, call fit inside 'with reserve(...)'."
            )
        return rounds.send_round(self._route, place, round, scores, checkpoint, offer)

    def _report(self, metrics: dict[str, Any], checkpoint: Any, offer: rounds.Offer | None) -> None:
        while self.reports and self.reports[-1]["round"] >= metrics["round"]:
            self.reports.pop()
        if metrics["round"] == 1:
            self._latest = None
        if self._to is None and checkpoint is not None:
            self._latest = pickle.loads(pickle.dumps(checkpoint))
        self.reports.append(metrics)
        if self._on_report is not None:
            self._on_report(dict(metrics))
        if self._offer_to_trial is not None:
            self._offer_to_trial(offer if self._every else None, for_next_report=True)
        if self._to is not None:
            self._to.report(metrics, checkpoint=checkpoint)

    def _end_fit(self, booster: Any) -> None:
        """Offer a trial the booster that its fit returns. The user may change or free that one."""
        if self._every and self._offer_to_trial is not None:
            copy = self._copy(booster)
            self._offer_to_trial(lambda: copy, for_next_report=False)

    def _copy(self, booster: Any) -> Any:
        raise NotImplementedError

    def _settled(self, checkpoint: Any, metrics: dict[str, Any]) -> Any:
        """A worker's checkpoint or None, completed with the metrics over all workers."""
        return checkpoint

    def _report_for(
        self, call: FitCall | None, metrics: dict[str, Any], checkpoint: Any, fetch: rounds.Offer
    ) -> None:
        """Report a relayed round. If that ends a trial, have ``fit`` raise the trial's exception.

        That exception is a `BaseException`, but not an `Exception`.
        """
        settled = partial(self._settled, metrics=metrics)
        try:
            self._report(metrics, settled(checkpoint), lambda: settled(fetch()))
        except Exception:
            raise
        except BaseException as end:
            if call is None:
                raise GangError(f"the training was stopped by {end!r}") from end
            call.cut_short_by = end
            raise

    def __deepcopy__(self, memo: object) -> Self:
        return self  # The clone of an estimator reports to the same place.

    def __getstate__(self) -> dict[str, Any]:
        route, turn = self._route, TURNS.get(current_block.get().turn or "")
        if not self._is_copy and turn is not None and turn.held:
            route = f"{turn.id}/{id(self)}", turn.id
            if route[0] not in turn.channel.listeners:
                report = partial(self._report_for, call := current_fit_call.get())
                if call is not None:
                    call.on_booster.append(self._end_fit)
                turn.cleanups.append(rounds.Relay(turn.channel, route[0], report).close)
        own: dict[str, Any] = {"reports": [], "_to": None, "_on_report": None, "_latest": None}
        return {**vars(self), **own, "_is_copy": True, "_route": route}
