"""What each account has lately held, and so who goes first in fair order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from dask_gang._leases.allocator.shares import ONE

#: What an account holds now counts as if it had been held for this many seconds more. That breaks
#: ties between accounts with the same usage, such as two new ones.
_LOOK_AHEAD = 0.001


@dataclass(frozen=True)
class Fairness:
    weight: Callable[[str], float]
    #: In seconds. With None, usage never fades.
    half_life: float | None


@dataclass(eq=False, slots=True)
class Account:
    name: str
    weight: float = 1
    #: Usage divided by weight, in a list of one. The sort key (`Order`) of each of the account's
    #: requests contains this same list, so one assignment moves them all and keeps their order.
    standing: list[float] = field(default_factory=lambda: [0.0])
    #: Names held times seconds, after fading, as of the time `at`.
    usage: float = 0
    at: float = 0
    #: How many millionths of names the account holds, its number of requests, and how many wait.
    holding: int = 0
    requests: int = 0
    waiting: int = 0


class Accounts:
    """All accounts. `common` is for requests that name none, and for all without fair order."""

    def __init__(self, fairness: Fairness | None) -> None:
        self.fairness = fairness
        self.now = 0.0
        self.common = Account("")
        self.by_name = {"": self.common}
        self._waiting: dict[Account, None] = {}
        self._sweep_at = 64

    def find(self, name: str) -> Account:
        if self.fairness is None:
            return self.common
        if name not in self.by_name:
            if len(self.by_name) >= self._sweep_at:
                self._forget_faded()
            self.by_name[name] = Account(name, self.fairness.weight(name), at=self.now)
        return self.by_name[name]

    def add_waiters(self, account: Account, change: int) -> None:
        account.waiting += change
        if account.waiting:
            self._waiting[account] = None
        else:
            del self._waiting[account]

    def add_holding(self, account: Account, change: int) -> None:
        self.usage(account)
        account.holding += change

    def usage(self, account: Account) -> float:
        if self.fairness is not None and (seconds := self.now - account.at) > 0:
            if half_life := self.fairness.half_life:
                mean_life = half_life / math.log(2)
                faded = -math.expm1(-seconds / mean_life)
                account.usage *= 1 - faded
                seconds = mean_life * faded
            account.usage += seconds * account.holding / ONE
            account.at = self.now
        return account.usage

    def rank(self) -> bool:
        """Update `Account.standing` of the waiting accounts. Return whether their order changed."""
        if self.fairness is None:
            return False
        moves = []
        for account in self._waiting:
            usage = self.usage(account) + _LOOK_AHEAD * account.holding / ONE
            moves.append((usage / account.weight, account.standing[0]))
            account.standing[0] = usage / account.weight
        return any(
            old > next_old or (new == next_new) != (old == next_old)
            for (new, old), (next_new, next_old) in itertools.pairwise(sorted(moves))
        )

    def _forget_faded(self) -> None:
        for name, account in list(self.by_name.items()):
            if name and not (account.requests or account.holding or self.usage(account) > 0.001):
                del self.by_name[name]
        self._sweep_at = 2 * len(self.by_name) + 64
