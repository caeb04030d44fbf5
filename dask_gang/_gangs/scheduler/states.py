"""Makes sure that a gang's ``rank.state`` is never lost silently. It does no I/O.

When one process of a gang dies or has to be stopped, all are replaced. The scheduler therefore
remembers which ranks have something in their state, and says so in `messages.OpenRank`. A rank that
should have a state but is in a new process fails the run before its function starts. The rank makes
that check itself, because the news of a death can reach the scheduler after the next run has begun.

The owner is told once: by that error, or by the `RankExitError` of the run in which the process
died. Later runs start from empty states.
"""

from __future__ import annotations


class KeptStates:
    """Which ranks of one gang have a ``rank.state`` that is not empty."""

    def __init__(self) -> None:
        self.ranks: set[int] = set()
        #: The run whose error has told the owner of the latest loss.
        self._told_by: str | None = None

    def note(self, run: str, index: int, has_state: bool) -> None:
        """Record what a rank has left. The processes of the run that told of a loss are ending."""
        if run != self._told_by:
            (self.ranks.add if has_state else self.ranks.discard)(index)

    def forget(self, run: str) -> bool:
        """Record that this run's error tells of a loss. Return whether any rank had a state."""
        had_any, self.ranks, self._told_by = bool(self.ranks), set(), run
        return had_any
