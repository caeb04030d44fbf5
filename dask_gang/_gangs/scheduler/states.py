"""Makes sure that a gang's ``rank.state`` is never lost silently. It does no I/O.

When one process of a gang dies or has to be stopped, all are replaced. The scheduler therefore
remembers which ranks have something in their state, and says so in `messages.OpenRank`. A rank that
should have a state but is in a new process fails the run before its function starts. The rank makes
that check itself, because the news of a death can reach the scheduler after the next run has begun.

A run that fails or is cancelled may cost the states too, but its caller knows that it has failed,
and the natural next run is one that builds them anew. So that run is not checked.
"""

from __future__ import annotations


class KeptStates:
    """Which ranks of one gang have a ``rank.state`` that is not empty."""

    def __init__(self) -> None:
        self.ranks: set[int] = set()
        #: The latest run that was aborted.
        self._aborted: str | None = None

    def note(self, run: str, index: int, has_state: bool) -> None:
        """Record what a rank has left. The processes of an aborted run may be about to end."""
        if run != self._aborted:
            (self.ranks.add if has_state else self.ranks.discard)(index)

    def forget(self, run: str) -> bool:
        """Expect no states after this aborted run. Return whether any rank had one."""
        had_any, self.ranks, self._aborted = bool(self.ranks), set(), run
        return had_any
