"""Finds the ranks that hold a run up: for good, or a little at every collective. It does no I/O."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

#: The seconds that a rank gets beyond its ``stall_timeout`` to start, import and read its inputs.
STARTING = 60
#: How many of the latest collectives are looked at.
_WINDOW = 50
#: A rank is late if it has kept all its peers waiting for `_NOTICEABLE` seconds, `_TIMES` times,
#: and accounts for `_SHARE` of all such waiting. Less than that is the noise of any machine.
_NOTICEABLE, _TIMES, _SHARE = 0.01, 5, 0.8


class Late(NamedTuple):
    rank: int
    times: int
    out_of: int
    mean_seconds: float


class Lateness:
    """Finds a late rank by the time it costs, since who is last to a quick collective is luck."""

    def __init__(self) -> None:
        self._delays: deque[tuple[int, float]] = deque(maxlen=_WINDOW)

    def add(self, last_rank: int, seconds: float) -> bool:
        """Note who came last to a collective, and by how much. Return whether it is noticeable."""
        self._delays.append((last_rank, seconds))
        return seconds >= _NOTICEABLE

    def late(self) -> Late | None:
        noticed = [(rank, seconds) for rank, seconds in self._delays if seconds >= _NOTICEABLE]
        if len(noticed) < _TIMES:
            return None
        ((rank, times),) = Counter(rank for rank, _ in noticed).most_common(1)
        own = sum(seconds for other, seconds in noticed if other == rank)
        if times < _TIMES or own < _SHARE * sum(seconds for _, seconds in noticed):
            return None
        return Late(rank, times, len(self._delays), own / times)


class TransferTimes:
    """The periods in which ranks stored checkpoints or moved data, while their peers may wait.

    A silent rank is excused for the longest one only. Otherwise a rank that checkpoints all the
    time would hide a peer that hangs.
    """

    def __init__(self) -> None:
        self._spans: dict[tuple[int, float], tuple[float, float]] = {}

    def add(self, rank: int, heard: float, start: float, end: float) -> None:
        """Note a period of transfer. Periods with the same ``heard`` join into one transfer.

        ``heard`` is the time of the rank's last report or collective.
        """
        start, _ = self._spans.get((rank, heard), (start, end))
        self._spans[rank, heard] = start, end

    def longest(self, since: float) -> float:
        return max([0, *(end - max(start, since) for start, end in self._spans.values())])

    def forget(self, before: float) -> None:
        self._spans = {key: span for key, span in self._spans.items() if span[1] >= before}


class Sign(NamedTuple):
    """A rank's signs of life. One that waits in a collective of ours is silent only if frozen."""

    silent_seconds: float
    collectives: int
    reports: int


def stalled_ranks(signs: Mapping[int, Sign], timeout: float) -> list[int]:
    """The ranks that the others wait for, if any rank has been silent for ``timeout`` seconds.

    Peers that wait in a collective of torch, or of another library, fall silent at about the same
    time as the rank that they wait for. So of the silent ranks, those with the fewest collectives,
    and then the fewest reports, are the stalled ones.
    """
    if all(sign.silent_seconds < timeout for sign in signs.values()):
        return []
    silent = {rank: sign for rank, sign in signs.items() if sign.silent_seconds >= timeout / 2}
    all_report = all(sign.reports for sign in silent.values())

    def position(rank: int) -> tuple[int, int]:
        return silent[rank].collectives, silent[rank].reports if all_report else 0

    hindmost = min(map(position, silent))
    return sorted(rank for rank in silent if position(rank) == hindmost)
