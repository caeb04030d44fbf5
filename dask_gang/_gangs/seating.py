"""Which GPU is each rank's own, and how ``LOCAL_RANK`` selects it. It does no I/O.

1. As under torchrun, ranks of a host that see the same devices, or none, take them in order.
2. If their lists differ, as dask-cuda's do, or come from a share, a rank's own device is the first
   of its list that no other rank has. If there is none, the ranks of a worker share its devices.
3. Those ranks then see the own devices of all of them, in rank order, and after these the rest of
   their list. CUDA refuses a device that is listed twice, so ranks that share one have one index.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distributed.comm import get_address_host

#: The devices that a gang may use on a worker, and whether a share has narrowed them down.
Devices = tuple[Sequence[str], bool]


class Seat(NamedTuple):
    local_index: int
    #: The rank's ``CUDA_VISIBLE_DEVICES``. Empty under rule 1, where the variable is left alone.
    visible: Sequence[str] = ()


def neighbours(members: Sequence[str], index: int) -> list[int]:
    """The ranks that are on the same host as rank ``index``, including itself, in order."""
    hosts = list(map(get_address_host, members))
    return [other for other, host in enumerate(hosts) if host == hosts[index]]


def seat_of(index: int, members: Sequence[str], devices: Mapping[str, Devices]) -> Seat:
    """Apply the rules above to one rank. ``members`` has the address of each rank."""
    ranks = neighbours(members, index)
    lists = {rank: tuple(devices[members[rank]][0]) for rank in ranks}
    is_share = devices[members[index]][1]
    if not all(lists.values()) or (len(set(lists.values())) == 1 and not is_share):
        return Seat(ranks.index(index))
    seen, turns = Counter[str](), dict[int, int]()
    for rank in ranks:
        turns[rank] = seen[members[rank]]
        seen[members[rank]] += 1
    own: dict[int, str] = {}
    for rank in sorted(ranks, key=turns.__getitem__):  # Each worker's first rank chooses first.
        free = (device for device in lists[rank] if device not in own.values())
        own[rank] = next(free, lists[rank][turns[rank] % len(lists[rank])])
    visible = list(dict.fromkeys([*map(own.__getitem__, ranks), *sorted(lists[index])]))
    return Seat(visible.index(own[index]), visible)
