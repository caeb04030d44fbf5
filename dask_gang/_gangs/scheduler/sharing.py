"""Gives each partition of a gang's data to one member."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler

from dask_gang._data.parts import Dataset
from dask_gang._gangs.scheduler import candidates
from dask_gang._spec import GangSpec

#: A member keeps the partitions that it holds, up to this many times the mean of bytes, because
#: moving data has a cost too.
_TOLERANCE = 1.25


class Partition(NamedTuple):
    nbytes: int
    #: The members that hold the partition.
    holders: Collection[str]


def share_out(
    scheduler: Scheduler, spec: GangSpec, parts: Sequence[Sequence[Key]], members: Sequence[str]
) -> list[str]:
    """Choose the member of each partition. This is done at every grant, so also for a retry."""
    partitions, inside = [], set(members)
    for part in parts:
        tasks = filter(None, map(scheduler.tasks.get, part))
        holders = inside.intersection(candidates.holders(scheduler, part[0]))
        partitions.append(Partition(sum(task.get_nbytes() for task in tasks), sorted(holders)))
    if spec["size"] is None and spec["min_size"] is None:
        # The caller may have placed the data on these very workers, and for a reason.
        homes = where_they_lie(partitions, members)
        if len(set(homes)) == min(len(members), len(partitions)):
            return homes
    return evenly(partitions, members)


def by_member(datasets: Sequence[Dataset], members: Sequence[str]) -> dict[str, list[Dataset]]:
    """For each member, every dataset with only that member's partitions."""
    shares: dict[str, list[Dataset]] = {member: [] for member in members}
    for name, parts, zipped in datasets:
        own = defaultdict(list)
        for home, keys in parts:
            own[home].append((home, keys))
        for member, share in shares.items():
            share.append((name, own[member], zipped))
    return shares


def where_they_lie(partitions: Sequence[Partition], members: Sequence[str]) -> list[str]:
    """For each partition, a member that holds it and has the fewest so far."""
    counts = dict.fromkeys(members, 0)
    homes = []
    for partition in partitions:
        homes.append(min(partition.holders or members, key=counts.__getitem__))
        counts[homes[-1]] += 1
    return homes


def evenly(partitions: Sequence[Partition], members: Sequence[str]) -> list[str]:
    """Choose a member for each partition, so that the members' counts differ by one at most.

    Within that, the bytes are spread evenly and few of them have to move.
    """
    each, extra = divmod(len(partitions), len(members))
    limit = _TOLERANCE * sum(partition.nbytes for partition in partitions) / len(members)
    counts, given, coming = (dict.fromkeys(members, 0) for _ in range(3))
    for nbytes, holders in partitions:
        for member in holders:
            coming[member] += nbytes

    def has_room(member: str) -> bool:
        return counts[member] < each + (extra > 0)

    homes = {}
    for index in sorted(range(len(partitions)), key=lambda index: -partitions[index].nbytes):
        nbytes, holders = partitions[index]
        for member in holders:
            coming[member] -= nbytes
        near = [m for m in holders if has_room(m) and (not given[m] or given[m] + nbytes <= limit)]
        home = homes[index] = min(
            near or filter(has_room, members), key=lambda member: given[member] + coming[member]
        )
        given[home] += nbytes
        counts[home] += 1
        extra -= counts[home] > each
    return [homes[index] for index in range(len(partitions))]
