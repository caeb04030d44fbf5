"""Turns one call of a function into steps. Everything here runs on a worker."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from enum import Enum, auto
from numbers import Real
from queue import SimpleQueue
from typing import Any, Literal, NoReturn

from dask_gang._errors import GangError
from dask_gang._gangs.client.gang import Gang, start_run
from dask_gang._hosting import stacks
from dask_gang._hosting.host import Host
from dask_gang._reports.rounds import Offer
from dask_gang._reports.values import plain
from dask_gang._reports.worker import StepSender
from dask_gang._runtime.scope import current_block, current_scope
from dask_gang._runtime.waiting import this_thread
from dask_gang.trials._ranks import StepRelay
from dask_gang.trials._trainable import name_of, takes_trial


class Step(Enum):
    """How a step has ended. Only after PLAIN may the actor take another without the runner."""

    PLAIN = auto()
    #: The step has given a checkpoint, or its result says that the trial is done.
    NOTABLE = auto()
    RETURNED = auto()


#: What the checkpoint that a function offers is good for: "resuming" if it is of the latest step,
#: and "ending" if it is of an earlier one. None if the function has no state that is not stored.
Offered = Literal["resuming", "ending", None]


def report_step(reports: StepSender, result: Mapping[str, Any], checkpoint: Any = None) -> Step:
    # A "done" that has no truth value must fail its trial here, not the runner later.
    is_done = bool(result.get("done"))
    reports.report(result, checkpoint)
    return Step.NOTABLE if is_done or checkpoint is not None else Step.PLAIN


class TrialStopped(BaseException):
    """Unwinds the function of an ended or paused trial, past any ``except Exception``."""


class TrialHandle:
    """The second argument of a trial's function, through which it reports and resumes.

    Attributes
    ----------
    id : int
        The trial's place in ``runner.trials``.
    gang : Gang
        The trial's workers. Whatever the function submits to Dask runs on them.
    metric : str
        The runner's ``metric``.
    """

    def __init__(
        self, call: FunctionCall, id: int, gang: Gang, reports: StepSender, metric: str
    ) -> None:
        self.metric = metric
        self.id = id
        self.gang = gang
        self._call = call
        self._reports = reports

    @property
    def checkpoint(self) -> Any:
        """The trial's latest checkpoint, or None if it has given none yet."""
        return self._reports.checkpoint()

    @property
    def preempted(self) -> bool:
        """Whether the gang had been asked to give way when this step began.

        If so, the trial gives up its workers at its next checkpoint, and resumes later.
        """
        return self._call.is_preempted

    def report(
        self, metrics: Mapping[str, Any] | float, checkpoint: Any = None, *, wait: bool = True
    ) -> None:
        """End a step. If the trial ends or is paused with it, this raises out of the function.

        Parameters
        ----------
        metrics : dict or number
            A number is the value of the runner's ``metric``.
        checkpoint : optional
            Anything that pickles. The function gets the latest when it resumes or restarts.
        wait : bool
            For functions that also serve as ranks. A trial waits for its checkpoint either way,
            because whether it goes on is decided on the stored step.

        Notes
        -----
        ``except Exception`` does not catch what this raises. Every checkpoint is stored, whatever
        ``checkpoint_every`` is. A `Folder` comes back as a local copy, which lasts until the worker
        begins another trial or resumes one.
        """
        self._call.report(metrics, checkpoint)

    def _offer(self, offer: Offer | None, *, for_next_report: bool) -> None:
        """Say how to make a checkpoint, for the case that the trial needs one and has got none.

        A booster is too slow to store at each round, and nobody knows which will be the last. An
        offer stands until the next one, or until a later report has a checkpoint.
        """
        self._call.offer, self._call.is_offer_for_next = offer, for_next_report

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `Gang.run`, with the trial's checkpoint as ``rank.checkpoint``.

        Each report of rank 0 that has the runner's ``metric`` is a step, with its checkpoint. If
        the trial ends or is paused at such a step, the ranks are stopped and this raises.
        """

        def step(metrics: dict[str, Any], checkpoint: Any) -> None:
            if self.metric in metrics:
                self.report(metrics, checkpoint)

        relay = StepRelay(self.checkpoint)
        return relay.follow(start_run(self.gang, fn, args, kwargs, relay), step)

    def __repr__(self) -> str:
        return f"<TrialHandle of trial {self.id}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a trial reports from its own function: send trial.id or trial.checkpoint instead, "
            "and report what comes back"
        )


class FunctionCall(Host[bool]):
    """One call of a trial's function, on a thread of its own, run one step at a time.

    The function runs only while the actor's thread waits for it in `advance` or `stop`, so its
    worker counts as occupied meanwhile. The new thread keeps a trial from inheriting the
    thread-local settings of the one before. `inbox` gets True to run the next step, and None to
    stop.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        id: int,
        config: dict[str, Any],
        reports: StepSender,
        gang: Gang,
        metric: str,
    ) -> None:
        self._name = name_of(function)
        super().__init__(f"dask-gang: {self._name} of trial {id}")
        handle = TrialHandle(self, id, gang, reports, metric)
        self._arguments = (config, handle) if takes_trial(function) else (config,)
        self.is_preempted = False
        #: The arguments of the latest `TrialHandle._offer`.
        self.offer: Offer | None = None
        self.is_offer_for_next = False
        self.offered: Offered = None
        self._function = function
        self._metric = metric
        self._reports = reports
        self._has_steps = not reports.started_afresh
        self._outbox: SimpleQueue[Step | BaseException] = SimpleQueue()
        #: Serialises `report`, which libraries may call from callbacks on threads of their own.
        self._reporting = threading.Lock()
        self._is_stopped = False
        self._scope, self._block = current_scope(), current_block.get()
        self._actor, self._blocker = threading.get_ident(), this_thread.blocker

    def advance(self) -> Step:
        """Let the function run until it reports, returns or raises."""
        if self.thread.ident is None:
            if self._scope is not None:
                self._scope.on_end(self._stop)  # An abandoned actor never calls `stop`.
            self.start()
        else:
            self.inbox.put(True)
        if isinstance(outcome := self._outbox.get(), BaseException):
            raise outcome
        return outcome

    def stop(self) -> BaseException | None:
        """Unwind the function, and return what it raised on the way out."""
        self._stop()
        if self._scope is not None:
            self._scope.forget(self._stop)
        last = None if self._outbox.empty() else self._outbox.get()
        return last if isinstance(last, Exception) else None

    def save(self) -> None:
        """Give the checkpoint that the function has offered."""
        self.offered = None
        if self.offer is None or (checkpoint := self.offer()) is None:
            raise GangError("its fit has failed, so the workers no longer have the booster")
        self._reports.save(checkpoint, "the checkpoint")

    def report(self, metrics: object, checkpoint: Any) -> None:
        result = self._as_result(metrics, "report() takes")
        with self._reporting:
            if not self._is_stopped:
                step = report_step(self._reports, result, checkpoint)
                self._age_offer(has_checkpoint=checkpoint is not None)
                self._has_steps = True
                self._outbox.put(step)
                if self.inbox.get():
                    return
            raise TrialStopped

    def _age_offer(self, has_checkpoint: bool) -> None:
        is_current, self.is_offer_for_next = self.is_offer_for_next, False
        if has_checkpoint and not is_current:
            self.offer = None
        if has_checkpoint or self.offer is None:
            self.offered = None
        else:
            self.offered = "resuming" if is_current else "ending"

    def _stop(self) -> None:
        self._is_stopped = True
        self.inbox.put(None)
        if self.thread.ident is not None:
            self.thread.join()
        self.offer = None  # It holds a model, and refers back to this call.

    def _serve(self) -> None:
        # This thread takes the place of the actor's: its waits end when the actor is stopped, and
        # its stack is shown as the actor's.
        if self._scope is not None:
            self._scope.enter(self._block)
        this_thread.blocker = self._blocker
        stacks.DELEGATES[self._actor] = threading.get_ident()
        try:
            value = self._execute()
            if self._is_stopped:
                return
            if value is not None or not self._has_steps:
                first = "return nothing," if self._has_steps else "call trial.report(), or return"
                must = f"{self._name} must {first}"
                report_step(self._reports, self._as_result(value, must))
            self._outbox.put(Step.RETURNED)
        except BaseException as error:
            self._outbox.put(error)
        finally:
            del stacks.DELEGATES[self._actor]
            # Break the reference cycle through the handle, which may hold a large model.
            self._arguments = ({},)

    def _execute(self) -> Any:
        try:
            return self._function(*self._arguments)
        except ValueError as error:
            if "only works in main thread" not in str(error):
                raise
            raise GangError(
                f"{self._name} needs the main thread, which a trial's function never has. "
                'Write it as a Trainable, and pass isolation="process".'
            ) from error

    def _as_result(self, value: object, who: str) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(number := plain(value), Real):
            return {self._metric: number}
        raise TypeError(f"{who} a dict of metrics or a number, not {type(value).__name__}")
