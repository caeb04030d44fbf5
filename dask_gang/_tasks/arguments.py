"""Keeps a record of each argument that children may share, and finds the futures in arguments."""

from __future__ import annotations

import asyncio
import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal
from weakref import WeakValueDictionary

from dask_gang._runtime import nests
from dask_gang._values.pieces import Bulk

SCALARS = frozenset({int, float, bool, type(None)})
#: An argument of this many bytes is not copied for each child: they all share the one object.
LARGE = 2**16
#: `spawn` searches at most this many items of containers for futures. Longer containers are
#: searched when the child starts or moves.
_ITEMS = 256
_SIZED = (list, tuple, dict, set, frozenset, deque)
_ARRAY_LIBRARIES = frozenset({"numpy", "pandas", "pyarrow", "torch", "jaxlib", "cupy"})


def is_long(value: Any) -> bool:
    return isinstance(value, _SIZED) and len(value) >= LARGE // 8


def is_large_array(value: Any) -> bool:
    kind = type(value)
    if kind is bytes or kind is str:
        return len(value) >= LARGE
    if not hasattr(kind, "__array__") or kind.__module__.partition(".")[0] not in _ARRAY_LIBRARIES:
        return False
    return int(value.nbytes if hasattr(kind, "nbytes") else 8 * getattr(value, "size", 0)) >= LARGE


class Shared:
    """The record of an argument that may be large. It lives as long as a child has the argument.

    The cached facts about ``value`` hold for all of those children, since none may change it.
    """

    #: How many children have been given the value.
    uses = 0
    #: Whether the value is a container with handles or futures in it. None until it is searched.
    _has_futures: bool | None = None
    #: Whether pickling the value has failed, and the cached answer of `parcels._is_flat`.
    is_unpicklable = False
    is_flat: bool | None = None
    #: Why `spawn` does not copy the value, and the ids of the objects in it. None until known.
    stays: Literal["large", "unpicklable"] | None = None
    reachable: set[int] | None = None
    #: If the value is a Dask future: the fetch of its result, which all the children wait for.
    fetch: Any = None
    #: The name by which workers refer to the value, once a child with it has moved. It is "" if the
    #: value is pickled inside each call instead of being sent separately.
    name: str | None = None
    #: The value's pickle, the objects in the value that other arguments may refer to, and the index
    #: of each of those by its id.
    bulk: Bulk | None = None
    members: Sequence[object] = ()
    member_indexes: dict[int, int] | None = None
    #: If the value comes from another worker: done once it has arrived, with None or the error.
    arrival: asyncio.Future[Exception | None] | None = None

    def __init__(self, value: Any) -> None:
        self.value = value
        self.length = len(value) if isinstance(value, nests.CONTAINERS) else None

    def is_current(self) -> bool:
        return self.length is None or self.length == len(self.value)

    def arrive(self, value: object) -> None:
        self.value, self.uses, self._has_futures = value, 2, False
        self.stays = "large"
        self.length = len(value) if isinstance(value, nests.CONTAINERS) else None

    def set_members(self, members: Sequence[object]) -> None:
        self.members = members
        self.member_indexes = {id(member): index for index, member in enumerate(members)}

    def has_futures(self, kinds: tuple[type, ...]) -> bool:
        if self._has_futures is None:
            # The garbage collector does not track numbers, text, arrays and tuples of those.
            items = (
                [] if self.length is None else [*filter(gc.is_tracked, nests.contents(self.value))]
            )
            self._has_futures = bool(nests.find(items, kinds))
        return self._has_futures


class Sharing:
    """The `Shared` records of the arguments that one job gives to children between two waits.

    After a wait the job may have changed an object for its next children, so it gets a new
    `Sharing`. Two kinds of record stay valid, because the job must not change those values: ``own``
    has its own arguments, and ``outer`` is its parent's `Sharing` at the time of its spawn.
    """

    _known: WeakValueDictionary[int, Shared] | None = None

    def __init__(self, own: Sequence[Shared] = (), outer: Sharing | None = None) -> None:
        self._outer = outer
        if own:
            self._known = WeakValueDictionary({id(shared.value): shared for shared in own})

    def note(self, value: object) -> Shared:
        if self._known is None:
            self._known = WeakValueDictionary()
        shared = self._known.get(id(value))
        if shared is None or not shared.is_current():
            shared = self._known[id(value)] = Shared(value)
        return shared

    def share(self, value: object) -> Shared:
        """Return the record of ``value``, and count one more child that is given it."""
        shared = self.note(value)
        shared.uses += 1
        return shared

    def uncopied(self, value: object) -> Shared | None:
        """The record of ``value``, if an earlier `spawn` has found that it is not to be copied."""
        shared = self._known.get(id(value)) if self._known else None
        return shared if shared and shared.stays and shared.is_current() else None

    def share_inner(self, value: object) -> Shared:
        """`share` for a value inside an argument or a function. It reuses an ancestor's record."""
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
    """Search ``values`` quickly, and return two lists.

    The first has the instances of ``kinds``. The second has ``share(x)`` for each ``x`` that may be
    large, including the containers that were too long to search.
    """
    found, shared = [], []
    groups, allowance = [values], _ITEMS
    for group in groups:
        for value in group:
            kind = type(value)
            if kind in SCALARS or ((kind is str or kind is bytes) and len(value) < LARGE):
                continue
            if isinstance(value, kinds):
                found.append(value)
            elif not isinstance(value, nests.CONTAINERS):
                shared.append(share(value))
            elif len(value) <= allowance:
                allowance -= len(value)
                groups.append(list(nests.contents(value)))
            elif isinstance(next(iter(nests.contents(value))), kinds):
                found += nests.find((value,), kinds)
            else:
                shared.append(share(value))
    return found, shared


def without_futures(shared: Iterable[Shared], kinds: tuple[type, ...]) -> set[int]:
    """The ids of the arguments that need not be searched again for each child."""
    return {id(x.value) for x in shared if not x.has_futures(kinds)}
