"""What `spawn` notes about a child's arguments, in a time that does not depend on their size."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from dask_gang._runtime import nests

SCALARS = frozenset({int, float, bool, type(None)})
#: A value of this many bytes is worth sending by itself, once for all the children that get it.
LARGE = 2**16
#: `spawn` looks at no more than this many items of containers. It leaves longer ones for later.
_ITEMS = 256
_CONTAINERS = (list, tuple, dict)


class Shared:
    """An argument that may be large. It lives as long as some child that was given it.

    What is found out about it holds for all of those children, since none may change it.
    """

    #: How many children have been given it.
    uses = 0
    #: Whether it is a container with handles or futures in it, once that is known.
    _has_futures: bool | None = None
    #: Whether pickling it has failed, and whether it is large and flat, once that is known.
    is_unpicklable = False
    is_flat: bool | None = None
    #: For a Dask future: the one fetch of its value.
    fetch: Any = None
    #: Its name among the workers, once it has moved. It is empty if it travels within calls.
    name: str | None = None
    #: Its pickle, and the objects in it that other arguments may refer to.
    frames: list[memoryview] | None = None
    members: Sequence[object] = ()
    member_indexes: dict[int, int] | None = None
    #: If it comes from another worker: this is done once it is here, or has the reason why not.
    arrival: asyncio.Future[Exception | None] | None = None

    def __init__(self, value: Any) -> None:
        self.value = value
        self.length = len(value) if isinstance(value, _CONTAINERS) else None

    def is_current(self) -> bool:
        return self.length is None or self.length == len(self.value)

    def arrive(self, value: object) -> None:
        self.value, self.uses, self._has_futures = value, 2, False
        self.length = len(value) if isinstance(value, _CONTAINERS) else None

    def set_members(self, members: Sequence[object]) -> None:
        self.members = members
        self.member_indexes = {id(member): index for index, member in enumerate(members)}

    def has_futures(self, kinds: tuple[type, ...]) -> bool:
        if self._has_futures is None:
            # The collector does not track numbers, text, arrays and tuples of those.
            items = [] if self.length is None else [*filter(gc.is_tracked, _contents(self.value))]
            self._has_futures = bool(nests.find(items, kinds))
        return self._has_futures


class Sharing:
    """The arguments of the children that one job spawns between two of its waits.

    After a wait the job may have changed an object for its next children, so it starts afresh.
    It must not change its ``own`` arguments, or what was noted in the ``outer`` one at its spawn.
    """

    _known: WeakValueDictionary[int, Shared] | None = None

    def __init__(self, own: Sequence[Shared] = (), outer: Sharing | None = None) -> None:
        self._outer = outer
        if own:
            self._known = WeakValueDictionary({id(shared.value): shared for shared in own})

    def share(self, value: object) -> Shared:
        if self._known is None:
            self._known = WeakValueDictionary()
        shared = self._known.get(id(value))
        if shared is None or not shared.is_current():
            shared = self._known[id(value)] = Shared(value)
        shared.uses += 1
        return shared

    def share_inner(self, value: object) -> Shared:
        """For what is inside an argument or a function, which an ancestor may have shared."""
        sharing: Sharing | None = self
        while sharing is not None:
            shared = sharing._known and sharing._known.get(id(value))
            if shared and shared.is_current():
                break
            sharing = sharing._outer
        else:
            shared = self.share(value)
        shared.uses += 1
        return shared


def survey(
    values: Collection[Any], kinds: tuple[type, ...], share: Callable[[object], Shared]
) -> tuple[list[Any], list[Shared]]:
    """The instances of ``kinds`` that are quick to find, and what else may be large."""
    found, shared = [], []
    groups, allowance = [values], _ITEMS
    for group in groups:
        for value in group:
            kind = type(value)
            if kind in SCALARS or ((kind is str or kind is bytes) and len(value) < LARGE):
                continue
            if isinstance(value, kinds):
                found.append(value)
            elif not isinstance(value, _CONTAINERS):
                shared.append(share(value))
            elif len(value) <= allowance:
                allowance -= len(value)
                groups.append(list(_contents(value)))
            elif isinstance(next(iter(_contents(value))), kinds):
                found += nests.find((value,), kinds)
            else:
                shared.append(share(value))
    return found, shared


def without_futures(shared: Iterable[Shared], kinds: tuple[type, ...]) -> set[int]:
    """The ids of the arguments that need not be searched again for each child."""
    return {id(x.value) for x in shared if not x.has_futures(kinds)}


def _contents(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container
