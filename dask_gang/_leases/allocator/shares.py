"""The arithmetic of shares.

Amounts are whole millionths, so that ten tenths make exactly one. A resource of which there is a
small whole number, such as 8 GPUs, consists of numbered *units*. A whole amount of it takes whole
units, and an amount below one lies within one unit, since no program can use two halves of
different devices.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

#: A copy of `_spec.THREADS`. The allocator cannot import that module, which reads Dask's settings.
THREADS = "threads"
ONE = 1_000_000
#: A resource with a larger amount than this is a quantity, such as bytes, and has no units.
MOST_UNITS = 64
#: Stands for an infinite amount, which a worker may declare.
_PLENTY = 2**100

#: What a request wants of each name.
Uses = tuple[tuple[str, int], ...]
#: For each resource, the amount of each of its units. A mere quantity counts as one large unit.
Stock = Mapping[str, tuple[int, ...]]

#: The share of a holder that has a name to itself.
WHOLE: Stock = {}


def as_uses(amounts: Mapping[str, float] | None) -> Uses | None:
    if not amounts:
        return None
    return tuple(sorted((name, max(int(amount * ONE), 1)) for name, amount in amounts.items()))


def as_stock(amounts: Mapping[str, float]) -> Stock:
    return {
        name: (ONE,) * int(amount)
        if has_units(name, amount)
        else (round(min(amount, _PLENTY) * ONE),)
        for name, amount in amounts.items()
    }


def has_units(resource: str, capacity: float) -> bool:
    return resource != THREADS and 1 <= capacity <= MOST_UNITS and capacity == int(capacity)


def carve(free: Stock, uses: Uses) -> Stock | None:
    """The share that ``uses`` would take out of ``free``, or None if it does not fit."""
    share = {}
    for resource, amount in uses:
        if (taken := _take(free.get(resource, ()), amount)) is None:
            return None
        share[resource] = taken
    return share


def _take(units: Sequence[int], amount: int) -> tuple[int, ...] | None:
    if sum(units) < amount:
        return None
    if len(units) == 1:
        return (amount,)
    # Use up what is left of a partly taken unit before starting on a whole one.
    least = amount if amount < ONE else 1 if amount % ONE else ONE
    taken = [0] * len(units)
    for free, index in sorted((free, index) for index, free in enumerate(units) if free >= least):
        taken[index] = min(free, amount)
        amount -= taken[index]
    return None if amount else tuple(taken)


def without(capacity: Stock, shares: Iterable[Stock]) -> Stock:
    """The capacity less the shares. A resource whose units changed under a holder has none left."""
    free = dict(capacity)
    for share in shares:
        for resource, taken in share.items():
            units = free.get(resource, ())
            if len(units) == len(taken):
                free[resource] = tuple(max(a - b, 0) for a, b in zip(units, taken, strict=True))
            else:
                free[resource] = ()
    return free


def covers(free: Stock, share: Stock) -> bool:
    return all(
        len(units := free.get(resource, ())) == len(taken)
        and all(a >= b for a, b in zip(units, taken, strict=True))
        for resource, taken in share.items()
    )


def fraction(share: Stock, capacity: Stock) -> int:
    """A share's size in millionths of a name: its largest fraction of any one resource."""
    parts = (ONE * sum(units) // (sum(capacity.get(r, ())) or 1) for r, units in share.items())
    return min(max(parts, default=ONE), ONE)
