"""Which ranks' checkpoints make one step, and when that step is whole. It does no I/O.

``report`` is no collective, and nothing declares who gives checkpoints. So when one rank has given
a piece, it has to be found out for each of the others whether it gives one too. The rules:

1. Ranks are *in step* if they have made equally many reports before their latest collective. The
   n-th reports of ranks that are in step are the same step. For others, so are those that come
   between the same two collectives, as when rank 0 alone reports each batch. A rank falls out of
   step if the others give with their first report after a collective, and it does with a later one.
   For rank 0, the start counts as a collective.
2. A rank has *passed* a step if it has made that report without a checkpoint. One that has never
   given any has also passed by entering a later collective, or by returning. One that may
   be about to fall out of step is waited for a little longer, and rank 0 until that is known.
3. A step is whole when every rank has given to it or passed it. It is dropped if it can no longer
   become so. If fewer ranks have given than to the step before, it may be a part of a sharded
   state. It then counts only if the same ranks give the next step too, or if it is one rank's and
   all the others return.
4. A rank that has never reported is not waited for again once it has passed. Nor is one that has
   shown nothing by the time that the only giver has waited for it a second time. That it gives
   nothing is then *presumed*.
5. If a rank gives to a step that it was counted out of, what was committed is *retracted*.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from dask_gang._errors import CheckpointError

P = TypeVar("P")


class Position(NamedTuple):
    """How far a rank has come. In a message it arrives as a plain tuple."""

    reports: int
    #: How many collectives the rank has entered, torch's included, and how many reports it had made
    #: before the last of them.
    collectives: int
    earlier: int

    def is_in_step(self, other: Position) -> bool:
        return self[1:] == other[1:]

    def is_same_step(self, other: Position) -> bool:
        is_between = self.collectives == other.collectives and not self.is_in_step(other)
        return is_between or self.reports == other.reports


#: A rank's `Position`, and whether ``rank.preempted`` was false when its code last looked.
Whereabouts = tuple[tuple[int, int, int], bool]


@dataclass(eq=False)
class Step(Generic[P]):
    #: The position of the first rank to give a piece, or of rank 0 if that has given one.
    at: Position
    pieces: dict[int, P]
    #: The ranks that have neither given nor passed, and those that were only counted out.
    awaited: set[int]
    counted_out: set[int] = field(default_factory=set)
    #: Awaited ranks that have made this report without a checkpoint, and may give with the next.
    lingering: set[int] = field(default_factory=set)
    is_dropped: bool = False
    presumed: bool = False


class Steps(Generic[P]):
    """The steps of one attempt. ``is_sharded``: several ranks gave its starting checkpoint."""

    def __init__(self, size: int, is_sharded: bool = False) -> None:
        self.open: list[Step[P]] = []
        #: When this is set, the caller has to undo this attempt's commits and then clear it.
        self.must_retract = False
        self._size = size
        self._is_sharded = is_sharded
        self._givers: set[int] = set()
        #: How many ranks gave to the latest whole step.
        self._usual = size if is_sharded else 0
        #: For each rank that has fallen out of step, the collective after which it last did.
        self._ahead: dict[int, int] = {}
        #: The ranks that are not waited for, each with whether that is only presumed.
        self._silent: dict[int, bool] = {}
        #: How many reports each rank had made when it returned.
        self._returned: dict[int, int] = {}
        #: For each rank, the latest whole step that it was counted out of.
        self._missed: dict[int, Position] = {}

    def give(self, rank: int, at: Position, piece: P) -> Step[P]:
        self._givers.add(rank)
        self._silent.pop(rank, None)
        if self._is_late(rank, at):
            self.must_retract = True
            return Step(at, {rank: piece}, set(), is_dropped=True)
        own = [step for step in self.open if rank in step.awaited | step.counted_out]
        if own:
            self._note_if_ahead(rank, at, own[0])
        at = self._placed(rank, at)
        between = [step for step in own if step.at.collectives == at.collectives]
        step = next((step for step in between + own if step.at.is_same_step(at)), None)
        if step is None:
            self._check_aligned(rank, at, own)
            self.open.append(step := self._new_step(rank, at))
        step.pieces[rank] = piece
        step.at = at if rank == 0 else step.at
        step.awaited.discard(rank)
        step.counted_out.discard(rank)
        for earlier in self.open[: self.open.index(step)]:
            earlier.awaited.discard(rank)
        return step

    def see(self, rank: int, at: Position) -> None:
        """Note a rank's position, up to which it has given all its checkpoints."""
        at = self._placed(rank, at)
        for step in [step for step in self.open if rank in step.awaited]:
            is_later, has_reported = (
                at.collectives > step.at.collectives,
                at.reports >= step.at.reports,
            )
            if has_reported and not is_later and at.is_in_step(step.at):
                if not self._may_be_ahead(rank, step.at):
                    step.awaited.remove(rank)
                elif rank != 0:
                    step.lingering.add(rank)
            elif has_reported and is_later:
                step.awaited.remove(rank)
            elif is_later and rank not in self._givers and not self._is_sharded:
                self._count_out(step, rank)
                if not at.reports:
                    self._silent[rank] = False

    def returned(self, rank: int, reports: int) -> None:
        self._returned[rank] = reports
        for step in self.open:
            self._settle_returned(step, rank)

    def expect_all(self) -> None:
        """Unless a step has shown which ranks give, judge the next as if all usually did."""
        self._usual = self._usual or self._size

    def presume(self) -> None:
        """Stop waiting for silent ranks (rule 4), as a giver has waited for them in vain."""
        for step in self.open:
            step.awaited -= step.lingering
        if len(self.open) > 1 and len(self._givers) == 1 and not self._is_sharded:
            self._silent.update(dict.fromkeys(self.open[0].awaited, True))
            for step in self.open:
                self._skip_silent(step)

    def take_closed(self) -> list[Step[P]]:
        """The steps that have become whole or were dropped, in order."""
        closed = []
        while self.open and (self.open[0].is_dropped or not self.open[0].awaited):
            step = self.open[0]
            if not step.is_dropped and len(step.pieces) < self._usual:
                if (counts := self._counts_with_fewer(step)) is None:
                    break
                step.is_dropped = not counts
            closed.append(self.open.pop(0))
            if not step.is_dropped:
                self._usual = len(step.pieces)
                self._missed.update(dict.fromkeys(step.counted_out, step.at))
        return closed

    def _counts_with_fewer(self, step: Step[P]) -> bool | None:
        """Whether the first open step counts with fewer pieces (rule 3), or None if unknown yet."""
        if len(self.open) > 1:
            after = self.open[1]
            if after.is_dropped or after.pieces.keys() - step.pieces.keys():
                return False
            return None if after.awaited else after.pieces.keys() == step.pieces.keys()
        if len(self._returned.keys() | step.pieces.keys()) == self._size:
            return len(step.pieces) == 1
        return None

    def _may_be_ahead(self, rank: int, behind: Position) -> bool:
        """Whether ``rank`` may give to the step at ``behind`` with a later report, by rule 1."""
        is_first = behind.reports == behind.earlier + 1 and (rank == 0 or behind.collectives > 0)
        gives = self._usual > 1 and (rank in self._givers or self._is_sharded)
        return is_first and len(self.open) == 1 and (gives or not self._usual)

    def _note_if_ahead(self, rank: int, at: Position, step: Step[P]) -> None:
        """Find out whether this piece, or the one that opened the step, is out of step."""
        if not step.at.is_in_step(at):
            return
        other = 0 if 0 in step.pieces else next(iter(step.pieces))
        if at.reports > step.at.reports and self._may_be_ahead(rank, step.at):
            self._ahead[rank] = at.collectives
        elif at.reports < step.at.reports and self._may_be_ahead(other, at):
            self._ahead[other] = at.collectives
            step.at = self._placed(other, step.at)

    def _placed(self, rank: int, at: Position) -> Position:
        """The position of a rank that has fallen out of step is in step with no other rank's."""
        return at._replace(earlier=-1 - rank) if self._ahead.get(rank) == at.collectives else at

    def _new_step(self, giver: int, at: Position) -> Step[P]:
        step: Step[P] = Step(at, {}, set(range(self._size)) - {giver})
        self._skip_silent(step)
        for rank in self._returned:
            self._settle_returned(step, rank)
        return step

    def _skip_silent(self, step: Step[P]) -> None:
        for rank in step.awaited & self._silent.keys():
            self._count_out(step, rank)
            step.presumed |= self._silent[rank]

    def _settle_returned(self, step: Step[P], rank: int) -> None:
        if rank in step.awaited:
            step.awaited.remove(rank)
            gives = rank in self._givers or self._is_sharded
            step.is_dropped |= gives and self._returned[rank] < step.at.reports

    def _count_out(self, step: Step[P], rank: int) -> None:
        step.awaited.remove(rank)
        step.counted_out.add(rank)

    def _is_late(self, rank: int, at: Position) -> bool:
        if (missed := self._missed.get(rank)) is None:
            return False
        is_before = (at.collectives, at.reports) < (missed.collectives, missed.reports)
        if is_before or at.is_same_step(missed):
            return True
        del self._missed[rank]
        return False

    def _check_aligned(self, rank: int, at: Position, own: list[Step[P]]) -> None:
        for step in own:
            if step.at.is_in_step(at) and step.at.reports > at.reports + 1:
                self.must_retract = True
                raise CheckpointError(
                    f"rank {rank} gives a checkpoint with its report {at.reports}, and rank "
                    f"{min(step.pieces)} has given one with its report {step.at.reports}, so it is "
                    "unclear which belong together. Let all ranks report equally often."
                )
