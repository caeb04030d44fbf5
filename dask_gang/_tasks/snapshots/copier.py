"""One attempt to copy a value."""

from __future__ import annotations

import copy
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from itertools import chain
from operator import length_hint
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from dask_gang._tasks.arguments import LARGE, Shared, Sharing, is_large_array, is_long
from dask_gang._tasks.snapshots import kinds
from dask_gang._tasks.snapshots.kinds import ATOMS, LEAVES
from dask_gang._values.pickling import Pickler

_UNKNOWN: Any = object()
_FLAT = frozenset({list, dict, set, tuple, frozenset})
#: An object counts as this many bytes, beside its pickle.
_ITEM = 8


class TooLarge(Exception):
    pass


class _NeedsPickle(Exception):
    pass


class Copier:
    """Copies values, and records what it has left uncopied.

    ``given`` maps the ids of some objects to what takes their place in the copy. Copying raises
    `TooLarge` at ``limit`` bytes. A value that is large by itself is neither copied nor counted.
    """

    def __init__(self, sharing: Sharing, given: Mapping[int, object], limit: float = LARGE) -> None:
        self._sharing, self._given, self._limit = sharing, given, limit
        self._bytes = 0
        #: Each flat container or array with its copy, so that one that occurs twice is copied once.
        self._flat: dict[int, tuple[object, object]] = {}
        #: The copies that `_quickly` has made of functions and their variables.
        self._closures: dict[int, Any] = {}
        #: The values that were not copied, because they are large or cannot be pickled, by id.
        self.uncopied: dict[int, Shared] = {}
        #: The objects that were copied and whose identity may matter.
        self.instances: list[object] = []
        #: The dicts and lists that functions and objects hold, each with its copy.
        self.variables: list[tuple[Any, Any]] = []
        #: Whether any copied object defines its own pickling.
        self.met_opaque = False

    def copy_all(self, values: list[Any], check: Callable[[], None] = lambda: None) -> list[Any]:
        """Return copies of ``values``. ``check()`` may raise before their pickle is loaded."""
        try:
            return [self._quickly(value) for value in values]
        except _NeedsPickle:
            self._closures.clear()
        parts: list[bytes] = []

        def write(data: Any) -> None:
            self.count(memoryview(data).nbytes)
            parts.append(data)

        pickler = _Pickler(self, write)
        # `pickler.variables` fills while `values` is pickled, so it is complete when its turn
        # comes.
        pickler.dump((values, pickler.variables))
        check()
        unpickler = _Unpickler(b"".join(parts), pickler.beside)
        copies, variables = unpickler.load()
        self.variables = list(zip(pickler.variables, variables, strict=True))
        return list(copies)

    def _quickly(self, value: Any) -> Any:
        """Copy ``value`` without a pickle, which is slow, or raise `_NeedsPickle`.

        This handles flat values and closures of those, which is all that most calls have.
        """
        if type(value) in LEAVES:
            return value
        if id(value) in self._closures:
            return self._closures[id(value)]
        if (same := self.at_a_glance(value)) is not _UNKNOWN:
            return same
        if type(value) is not FunctionType or value.__defaults__ or value.__kwdefaults__:
            raise _NeedsPickle
        cells, unfilled = [], []
        for cell in value.__closure__ or ():
            if id(cell) not in self._closures:
                contents = kinds.parts_of(cell)
                self._closures[id(cell)] = CellType() if contents else cell
                unfilled += [(self._closures[id(cell)], part) for part in contents]
            cells.append(self._closures[id(cell)])
        function = self._closures[id(value)] = _new_function(value, cells)
        for cell, part in unfilled:
            cell.cell_contents = self._quickly(part)
            if isinstance(part, dict | list):
                self.variables.append((part, cell.cell_contents))
        for name, part in value.__dict__.items():
            function.__dict__[name] = self._quickly(part)
        return function

    def count(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= self._limit:
            raise TooLarge

    def at_a_glance(self, value: Any) -> Any:
        """What stands for ``value`` in the copy, or `_UNKNOWN` if it takes a pickle to tell."""
        kind: type = type(value)
        if id(value) in self._given:
            return self._given[id(value)]
        if kinds.is_never_copied(kind) or kinds.is_fixed(value):
            return value
        if (shared := self._sharing.uncopied(value)) or _is_large(value):
            shared = self.uncopied[id(value)] = shared or self._sharing.note(value)
            if shared.stays is None:
                shared.stays = "large"
            return value
        if kind in _FLAT:
            return self._copy_flat(value)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject:
            if id(value) not in self._flat:
                self.count(value.nbytes)
                self._flat[id(value)] = value, value.copy(order="K")
            return self._flat[id(value)][1]
        if hasattr(kind, "__dask_graph__") and kind.__module__.startswith("dask."):
            # A shallow copy is enough: assigning a column replaces the collection's graph, and a
            # graph never changes.
            return copy.copy(value)
        return _UNKNOWN

    def _copy_flat(self, container: Any) -> Any:
        if id(container) not in self._flat:
            items = [*container, *container.values()] if type(container) is dict else container
            if (found := set(map(type, items))) == {tuple}:
                found = set(map(type, items := list(chain.from_iterable(items))))
            if not found <= LEAVES:
                return _UNKNOWN
            text = sum(map(length_hint, items)) if str in found or bytes in found else 0
            self.count(_ITEM * len(container) + text)
            self._flat[id(container)] = container, type(container)(container)
        return self._flat[id(container)][1]


def _is_large(value: Any) -> bool:
    if is_long(value) or is_large_array(value):
        return True
    kind: type = type(value)
    # An object that pickles itself, such as a fitted model, is one value with its arrays.
    is_opaque = bool(kind.__dictoffset__) and not kinds.is_plain(kind)
    return is_opaque and any(map(is_large_array, vars(value).values()))


class _Pickler(Pickler):
    """Puts each value that needs no pickle into ``beside``, and pickles only its index there."""

    def __init__(self, copier: Copier, write: Callable[[Any], None]) -> None:
        super().__init__(SimpleNamespace(write=write))
        self._copier = copier
        self.beside: list[object] = []
        self.variables: list[object] = []

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind in ATOMS and not ((kind is str or kind is bytes) and len(value) >= LARGE):
            return None
        self._copier.count(_ITEM)
        if kind is _Same:
            same = value.value
        elif (same := self._copier.at_a_glance(value)) is _UNKNOWN:
            return None
        self.beside.append(same)
        return len(self.beside) - 1

    def reducer_override(self, value: Any) -> Any:
        kind: type = type(value)
        if kind is CellType:
            return _new_cell, (), (value.cell_contents,), None, None, _fill_cell
        if kinds.is_plain(kind) or kinds.is_callable_with_values(value):
            self.variables += (x for x in kinds.parts_of(value) if isinstance(x, dict | list))
        else:
            self._copier.met_opaque = True
        if kind is FunctionType:
            # A variable that has no value yet stays shared, since the child may need it later.
            cells = [
                cell if kinds.parts_of(cell) else _Same(cell) for cell in value.__closure__ or ()
            ]
            state = value.__defaults__, value.__kwdefaults__, value.__dict__
            return _new_function, (_Same(value), cells), state, None, None, _fill_function
        hashing: object = kind.__hash__
        if hashing is object.__hash__ or kinds.is_record(value):
            self._copier.instances.append(value)
        return super().reducer_override(value)


class _Same:
    def __init__(self, value: object) -> None:
        self.value = value


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, beside: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._beside = beside

    def persistent_load(self, index: int) -> object:
        return self._beside[index]


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]


def _new_function(like: FunctionType, cells: list[CellType]) -> FunctionType:
    function = FunctionType(like.__code__, like.__globals__, like.__name__, None, tuple(cells))
    function.__qualname__, function.__module__ = like.__qualname__, like.__module__
    function.__doc__, function.__annotations__ = like.__doc__, like.__annotations__
    return function


def _fill_function(function: FunctionType, state: tuple[Any, Any, Any]) -> None:
    function.__defaults__, function.__kwdefaults__, attributes = state
    function.__dict__.update(attributes)
