"""What `spawn` notes about the large arguments of children, and the futures among the others."""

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
#: `spawn` looks at no more than this many items of containers. It leaves longer ones for later.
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
    #: Why `spawn` does not copy it, and the ids of the objects in it, once those are known.
    stays: Literal["large", "unpicklable"] | None = None
    reachable: set[int] | None = None
    #: For a Dask future: the one fetch of its value.
    fetch: Any = None
    #: Its name among the workers, once it has moved. It is empty if it travels within calls.
    name: str | None = None
    #: Its pickle, and the objects in it that other arguments may refer to.
    bulk: Bulk | None = None
    members: Sequence[object] = ()
    member_indexes: dict[int, int] | None = None
    #: If it comes from another worker: this is done once it is here, or has the reason why not.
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
            # The collector does not track numbers, text, arrays and tuples of those.
            items = (
                [] if self.length is None else [*filter(gc.is_tracked, nests.contents(self.value))]
            )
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

    def note(self, value: object) -> Shared:
        if self._known is None:
            self._known = WeakValueDictionary()
        shared = self._known.get(id(value))
        if shared is None or not shared.is_current():
            shared = self._known[id(value)] = Shared(value)
        return shared

    def share(self, value: object) -> Shared:
        """`note`, and count one more child that is given it."""
        shared = self.note(value)
        shared.uses += 1
        return shared

    def uncopied(self, value: object) -> Shared | None:
        """Its note, if an earlier `spawn` has found that ``value`` is not to be copied."""
        shared = self._known.get(id(value)) if self._known else None
        return shared if shared and shared.stays and shared.is_current() else None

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
