"""The states of a trial, and the only ways to get from one to another.

A trial starts PENDING: it has a configuration and nothing else. Asking to start or resume it makes
it SCHEDULED, and no PENDING trial starts while one is SCHEDULED. With workers it is RUNNING. If it
loses them before it is over, by a failure or an interruption, it is SCHEDULED again. A PAUSED
trial has a checkpoint, or is about to have one. TERMINATED and ERROR are final, except that a
restore can make a trial run again.

An illegal event raises and changes nothing.
"""

from __future__ import annotations

from enum import Enum
from typing import Literal

from dask_gang._errors import GangError


class TrialStatus(str, Enum):
    """The state of a trial. Each compares equal to its name."""

    PENDING = "PENDING"
    SCHEDULED = "SCHEDULED"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


class IllegalCall(GangError, ValueError):
    """The trial is in no state for this call."""


PENDING, SCHEDULED, RUNNING, PAUSED, TERMINATED, ERROR = TrialStatus
FINAL = (TERMINATED, ERROR)

Event = Literal["start", "place", "pause", "stop", "restart", "fail"]
TRANSITIONS: dict[Event, dict[TrialStatus, TrialStatus]] = {
    "start": {PENDING: SCHEDULED, SCHEDULED: SCHEDULED, PAUSED: SCHEDULED},
    # A PAUSED trial is placed when it is resumed before it has left its workers.
    "place": {PENDING: RUNNING, SCHEDULED: RUNNING, PAUSED: RUNNING},
    "pause": {SCHEDULED: PAUSED, RUNNING: PAUSED},
    "stop": {PENDING: TERMINATED, SCHEDULED: TERMINATED, RUNNING: TERMINATED, PAUSED: TERMINATED},
    # A PAUSED trial restarts or fails when its last step or its save fails.
    "restart": {RUNNING: SCHEDULED, PAUSED: SCHEDULED},
    "fail": {RUNNING: ERROR, PAUSED: ERROR},
}


def after(event: Event, status: TrialStatus, trial: int) -> TrialStatus:
    """The status that ``event`` leads to. The id of the trial is for the error message."""
    legal = TRANSITIONS[event]
    if status not in legal:
        *others, last = legal
        raise IllegalCall(
            f"cannot {event} trial {trial}: it is {status}, not {', '.join(others)} or {last}"
        )
    return legal[status]
