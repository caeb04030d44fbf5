"""The errors that dask-gang raises."""

from __future__ import annotations

import sys
from collections.abc import Sequence


class GangError(Exception):
    """The base of every error that is particular to dask-gang."""


class WorkerLostError(GangError):
    """A worker that the call depends on died, was retired or was evicted."""


class LeaseLostError(GangError):
    """A lock or gang was taken away from its holder."""


class PreemptedError(LeaseLostError):
    """A preemptible gang has had to give way to a higher priority, or to return a loan."""


class LifetimeError(PreemptedError):
    """A job or trial has had most of a worker's lifetime, and has to move now that it ends."""


class TimeLimitError(LeaseLostError):
    """A gang, job or trial has held its workers for its ``time_limit``."""


class DeadlockError(GangError):
    """The request would wait, through others, for the block that it was made in."""


class InfeasibleError(GangError):
    """The cluster, or the enclosing gang, cannot meet the request."""


class RankExitError(GangError):
    """The process of a rank or actor has ended unasked. The message has its last output.

    Attributes
    ----------
    rank
        The rank's index, or None for an actor.
    returncode
        The exit code, or minus the number of the signal that killed it. None if it is not known.
    """

    def __init__(
        self, message: str, rank: int | None = None, returncode: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.returncode = returncode


class StalledError(GangError):
    """A rank made no report and no collective for its ``stall_timeout``.

    Attributes
    ----------
    ranks
        The indexes of the ranks that the others waited for.
    stacks
        Where each rank was at the time, as text, in rank order.
    """

    def __init__(self, message: str, ranks: Sequence[int] = (), stacks: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.stacks = list(stacks)


class CheckpointError(GangError, OSError):
    """The ``path`` of a run is in use, or cannot be read or written. Its contents are kept."""


class RowsError(ValueError):
    """Rows may have lost their labels, or be there twice."""


if sys.version_info >= (3, 11):

    class WaitTimeoutError(GangError, TimeoutError):
        """A wait timed out. The message says what it was waiting for."""

else:
    import asyncio

    class WaitTimeoutError(GangError, TimeoutError, asyncio.TimeoutError):
        """A wait timed out. The message says what it was waiting for."""


class WorkerNotBackError(WorkerLostError, WaitTimeoutError):
    """A worker that a job has named was lost, and did not come back in time."""


def add_note(error: BaseException, note: str) -> None:
    """``BaseException.add_note``, also on Python 3.10."""
    error.__dict__.setdefault("__notes__", []).append(note)
