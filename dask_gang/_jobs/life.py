"""The life of one job, as a pure state machine: events in, effects out, and no I/O.

The scheduler runs it for `submit_gang`, and a trial runner for each trial. The rules:

1. A job asks for workers only once it has its inputs. It then gets them, checks its data, and
   runs. Each of those requests is one lease, and a job has at most one that has not ended.
2. An error of its code, a stall or a lost worker is a *failure*. The job restarts after as many
   failures as it has retries, and the next one ends it.
3. To give way, or to grow, costs no retry. A job does either at a checkpoint, so that it loses
   nothing, and giving way comes first. Only the end of its notice preempts it between checkpoints.
   A worker's planned end is such a notice. But a job that uses up one lifetime of its workers
   after another without a checkpoint would never finish, so after a few that is a failure.
4. A worker that is lost before the job's code has begun on it is a *false start*, which costs no
   retry either. After a few in a row it does, since what the job sends may be killing the workers.
5. A *refusal* ends the job, since trying again cannot help: a timeout, a request that cannot be
   met, changed data, its time limit, or the end of the cluster or of the gang around it.
6. It ends exactly once: as done, failed or cancelled.

An event that has no row in the table raises ValueError and changes nothing.
"""

from __future__ import annotations

from enum import IntEnum, auto

from dask_gang._errors import LifetimeError, PreemptedError, StalledError, WorkerLostError

MOST_FALSE_STARTS = 5
MOST_WASTED_LIFETIMES = 5


class JobState(IntEnum):
    NEW = auto()
    #: The job waits for its inputs, or for the workers that it has named to come back.
    PREPARING = auto()
    QUEUED = auto()
    #: The job holds its workers, and its code has not begun.
    STARTING = auto()
    RUNNING = auto()
    #: The job has no lease, and waits for the code of its last attempt to stop.
    RESTARTING = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


class JobEvent(IntEnum):
    SUBMIT = auto()
    READY = auto()
    GRANT = auto()
    BEGIN = auto()
    FINISH = auto()
    ERROR = auto()
    STALL = auto()
    LOSE = auto()
    PREEMPT = auto()
    GROW = auto()
    REFUSE = auto()
    CANCEL = auto()


class JobEffect(IntEnum):
    """The actions that a transition asks for. `ScheduledJob` has a method for each."""

    REQUEST_LEASE = auto()
    CHECK_DATA = auto()
    START_RANKS = auto()
    END_LEASE = auto()
    CHARGE = auto()
    AWAIT_DRAIN = auto()
    CONCLUDE = auto()


Effects = tuple[JobEffect, ...]
_Row = tuple[JobState, Effects]

_S, _E, _DO = JobState, JobEvent, JobEffect
_RESTART = _S.RESTARTING, (_DO.END_LEASE, _DO.AWAIT_DRAIN)
#: By rule 2, `JobLife.handle` uses `_GIVE_UP` instead if the job has no retry left.
_RETRY = _S.RESTARTING, (_DO.END_LEASE, _DO.CHARGE, _DO.AWAIT_DRAIN)
_GIVE_UP = _S.FAILED, (_DO.END_LEASE, _DO.CHARGE, _DO.CONCLUDE)


def _with_lease(state: JobState) -> dict[tuple[JobState, JobEvent], _Row]:
    return {
        (state, _E.LOSE): _RETRY,
        (state, _E.PREEMPT): _RESTART,
        (state, _E.REFUSE): (_S.FAILED, (_DO.END_LEASE, _DO.CONCLUDE)),
        (state, _E.CANCEL): (_S.CANCELLED, (_DO.END_LEASE, _DO.CONCLUDE)),
    }


TABLE: dict[tuple[JobState, JobEvent], _Row] = {
    (_S.NEW, _E.SUBMIT): (_S.PREPARING, (_DO.REQUEST_LEASE,)),
    (_S.NEW, _E.REFUSE): (_S.FAILED, (_DO.CONCLUDE,)),
    (_S.NEW, _E.CANCEL): (_S.CANCELLED, (_DO.CONCLUDE,)),
    **_with_lease(_S.PREPARING),
    (_S.PREPARING, _E.READY): (_S.QUEUED, ()),
    **_with_lease(_S.QUEUED),
    (_S.QUEUED, _E.GRANT): (_S.STARTING, (_DO.CHECK_DATA,)),
    **_with_lease(_S.STARTING),
    # By rule 4, `JobLife.handle` uses `_RETRY` instead after too many false starts in a row.
    (_S.STARTING, _E.LOSE): _RESTART,
    (_S.STARTING, _E.ERROR): _RETRY,
    (_S.STARTING, _E.BEGIN): (_S.RUNNING, (_DO.START_RANKS,)),
    **_with_lease(_S.RUNNING),
    (_S.RUNNING, _E.FINISH): (_S.DONE, (_DO.END_LEASE, _DO.CONCLUDE)),
    (_S.RUNNING, _E.ERROR): _RETRY,
    (_S.RUNNING, _E.STALL): _RETRY,
    (_S.RUNNING, _E.GROW): _RESTART,
    (_S.RESTARTING, _E.SUBMIT): (_S.PREPARING, (_DO.REQUEST_LEASE,)),
    (_S.RESTARTING, _E.REFUSE): (_S.FAILED, (_DO.CONCLUDE,)),
    (_S.RESTARTING, _E.CANCEL): (_S.CANCELLED, (_DO.CONCLUDE,)),
}

ENDED = frozenset({_S.DONE, _S.FAILED, _S.CANCELLED})


class JobLife:
    __slots__ = ("failures", "false_starts", "retries", "state")

    def __init__(self, retries: int, false_starts: int = 0) -> None:
        self.state = JobState.NEW
        self.retries = retries
        self.failures = 0
        self.false_starts = false_starts

    def handle(self, event: JobEvent) -> Effects:
        if (row := TABLE.get((self.state, event))) is None:
            raise ValueError(f"a job that is {self.state.name} cannot take {event.name}")
        if event is JobEvent.BEGIN:
            self.false_starts = 0
        elif event is JobEvent.LOSE and self.state is JobState.STARTING:
            self.false_starts += 1
            row = row if self.false_starts <= MOST_FALSE_STARTS else _RETRY
        if JobEffect.CHARGE in row[1]:
            self.failures += 1
            row = row if self.failures <= self.retries else _GIVE_UP
        self.state, effects = row
        return effects


def event_for(loss: BaseException) -> JobEvent:
    """The event for a job whose lease was ended with the error ``loss``."""
    if isinstance(loss, PreemptedError):
        return JobEvent.PREEMPT
    if isinstance(loss, StalledError):
        return JobEvent.STALL
    return JobEvent.LOSE if isinstance(loss, WorkerLostError) else JobEvent.REFUSE


def at_checkpoint(*, preempted: bool, may_grow: bool = False) -> JobEvent | None:
    """The event that stops a running job after a stored checkpoint, or None if the job goes on."""
    return JobEvent.PREEMPT if preempted else JobEvent.GROW if may_grow else None


class Headway:
    """Counts the attempts that ended with a worker's lifetime since the job's last checkpoint."""

    def __init__(self) -> None:
        self._checkpoints = self._wasted = 0

    def is_hopeless(self, loss: BaseException, checkpoints: int) -> bool:
        """Whether an attempt that ``loss`` has ended counts as a failure, by rule 3.

        ``checkpoints`` is how many the job has stored so far.
        """
        if checkpoints != self._checkpoints:
            self._checkpoints, self._wasted = checkpoints, 0
        elif isinstance(loss, LifetimeError):
            self._wasted += 1
            return self._wasted > MOST_WASTED_LIFETIMES
        return False

    def explain(self, loss: BaseException) -> WorkerLostError:
        return WorkerLostError(
            f"{loss}, as in {self._wasted} attempts with no checkpoint. Report checkpoints more "
            "often, or give the workers a longer lifetime."
        )


class Room:
    """Decides whether spare workers have been free for long enough to be worth a restart."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._since: float | None = None

    def look(self, now: float, spare: int) -> bool:
        """Note how many more workers the job could have now, and return whether it should grow."""
        if not spare:
            self._since = None
            return False
        self._since = now if self._since is None else self._since
        return now - self._since >= self._patience
