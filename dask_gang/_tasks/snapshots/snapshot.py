"""Copies a call, except for the parts of it that turn out to be large or cannot be pickled."""

from __future__ import annotations

import gc
import math
from types import FunctionType
from typing import Any

from dask_gang._tasks.arguments import LARGE, Shared, Sharing, is_large_array
from dask_gang._tasks.job import Call
from dask_gang._tasks.snapshots import kinds
from dask_gang._tasks.snapshots.copier import Copier, TooLarge
from dask_gang._tasks.snapshots.memos import is_memo

#: The search for what is large goes this many levels into an argument, and through so many items.
_DEPTH, _ITEMS = 6, 256
#: A container of up to this many small items is copied, whatever they add up to.
_FEW = 32


class Snapshot:
    """The copy of one call. ``sharing`` records what is not copied, for the next children."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        #: The large and the unpicklable values of the call.
        self.uncopied: dict[int, Shared] = {}
        #: The small objects that are not copied, because a large value contains them too.
        self._members: dict[int, object] = {}
        #: The dicts and lists that may yet turn out to be memos, each with its copy.
        self.variables: list[tuple[Any, Any]] = []
        self._allowance = _ITEMS

    def take(self, call: Call) -> Call:
        values = _flattened(call)
        try:
            copier, copies = self._copy_small(values)
        except Exception:
            opened: set[int] = set()
            for value in values:
                self._sift(value, _DEPTH, opened, around=())
            copier, copies = self._copy(values)
        if copier.instances and (members := _members_of_large_values(copier)):
            self._members, before = members, copier.uncopied
            copier, copies = self._copy(values)
            # The members refer to the large values in turn, so they count as large themselves.
            if before.keys() - copier.uncopied.keys():
                self._members = {}
                for member in members.values():
                    self._leave(member, TooLarge())
                copier, copies = self._copy(values)
        self.uncopied, self.variables = copier.uncopied, copier.variables
        return _rebuilt(call, copies)

    def with_memos(self, call: Call) -> Call:
        """The copied ``call``, with the parent's own memos in the place of their copies."""
        memos = {id(copy): own for own, copy in self.variables if is_memo(own, copy, self.uncopied)}
        if not memos:
            return call
        uncopied = {key: shared.value for key, shared in self.uncopied.items()}
        copier = Copier(self._sharing, self._members | uncopied | memos, math.inf)
        return _rebuilt(call, copier.copy_all(_flattened(call)))

    def _copy(self, values: list[Any], limit: float = math.inf) -> tuple[Copier, list[Any]]:
        copier = Copier(self._sharing, self._members, limit)
        return copier, copier.copy_all(values)

    def _copy_small(self, values: list[Any]) -> tuple[Copier, list[Any]]:
        copier = Copier(self._sharing, self._members, LARGE)

        def check() -> None:
            # A large value that is seen for the first time may be temporary state that an object
            # has built for its pickle. Then the object itself has to be shared, which `_sift` does.
            new = (
                x for key, x in copier.uncopied.items() if not x.uses and key not in self.uncopied
            )
            if copier.met_opaque and any(new):
                raise TooLarge

        return copier, copier.copy_all(values, check)

    def _sift(self, value: object, depth: int, opened: set[int], around: tuple[type, ...]) -> None:
        """Mark as uncopied the smallest parts of ``value`` that keep it from being copied.

        ``opened`` has the ids of the values that were searched already, and ``around`` the classes
        of the objects that contain ``value``.
        """
        if type(value) in kinds.LEAVES or id(value) in opened:
            return
        try:
            self.uncopied |= self._copy_small([value])[0].uncopied
            return
        except Exception as error:
            problem = error.with_traceback(None)
        kind: type = type(value)
        parts, is_object = kinds.parts_of(value), kinds.is_plain(kind)
        # An object that holds a lock or a socket is there to be shared. An object within one of
        # its own class is a structure, such as a tree, of which a part cannot be copied.
        is_whole = is_object and (
            kind in around or not (isinstance(problem, TooLarge) or kinds.is_record(value))
        )
        inner = [part for part in parts if type(part) not in kinds.LEAVES]
        if is_whole or not (depth and parts) or len(inner) > self._allowance:
            return self._leave(value, problem)
        opened.add(id(value))
        self._allowance -= len(inner)
        for part in inner:
            self._sift(part, depth - 1, opened, (*around, kind))
        is_small = len(parts) <= _FEW or kinds.is_callable_with_values(value)
        try:
            self._copy([value], math.inf if is_small else LARGE)
        except Exception as error:
            self._leave(value, error)

    def _leave(self, value: object, problem: Exception) -> None:
        shared = self.uncopied[id(value)] = self._sharing.note(value)
        shared.stays = "large" if isinstance(problem, TooLarge) else "unpicklable"


def _members_of_large_values(copier: Copier) -> dict[int, object]:
    """The copied objects, by id, that are also inside one of the large uncopied values.

    They must not be copied either: a copy of one node of a large graph would not be found in that
    graph.
    """
    members: dict[int, object] = {}
    for shared in copier.uncopied.values():
        if shared.stays == "large" and not is_large_array(shared.value):
            if shared.reachable is None:
                shared.reachable = _reachable(shared.value)
            members |= {id(x): x for x in copier.instances if id(x) in shared.reachable}
    return members


def _reachable(value: object) -> set[int]:
    """The ids of the containers and objects in ``value``, at any depth."""
    found, level = {id(value)}, [value]
    while level:
        fresh = {id(x): x for x in filter(gc.is_tracked, gc.get_referents(*level))}
        level = [x for key, x in fresh.items() if key not in found and _is_data(type(x))]
        found.update(fresh)
    return found


def _is_data(kind: type) -> bool:
    return kind is not FunctionType and not kinds.is_never_copied(kind)


def _flattened(call: Call) -> list[Any]:
    fn, (args, kwargs) = call
    return [fn, *args, *kwargs.values()]


def _rebuilt(call: Call, values: list[Any]) -> Call:
    args, kwargs = call[1]
    end = 1 + len(args)
    return values[0], (tuple(values[1:end]), dict(zip(kwargs, values[end:], strict=True)))
