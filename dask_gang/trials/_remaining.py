"""Which configurations of an iterable are still to run after a restore.

The journal has only the drawn configurations. The iterable may be the same as before, a changed
grid, or a random search that gives other values each time and is only to be continued.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import chain, islice
from types import CodeType, FunctionType
from typing import Any

from dask_gang._data.fingerprints import fingerprint, is_table
from dask_gang._reports.values import plain
from dask_gang._text import plural
from dask_gang.trials._snapshots import snapshot

_ATOMS = (type(None), bool, int, float, complex, str, bytes)


def remaining(
    search: Iterable[Any], earlier: Sequence[object], notice: Callable[[str], None]
) -> tuple[Iterator[object], int | None]:
    """Return copies of the configurations still to run, and an upper bound on their number.

    ``earlier`` has those that the journal knows. The bound is None for a search without a length.
    """
    known = Counter(map(_key, earlier))
    if not isinstance(search, Sized):
        # A generator may change an object for its next configuration.
        draws = (snapshot(config, objects=True) for config in search)
        return _of_generator(draws, known, notice), None
    # A collection's objects stay themselves, so that they compare equal to the caller's.
    rest: Iterator[object] = map(snapshot, search)
    first = list(islice(rest, len(earlier)))
    if Counter(map(_key, first)) == known or _is_random(search, first):
        return rest, len(search) - len(earlier)
    notice("The search has changed, so each of its configurations that is new here will run.")
    return (config for config in chain(first, rest) if not _take(config, known)), len(search)


def _of_generator(
    draws: Iterator[object], known: Counter[Hashable], notice: Callable[[str], None]
) -> Iterator[object]:
    """Yield the draws of a generator that are still to run.

    Until the generator repeats an earlier configuration, it is taken for a random search, and as
    many draws are held back as there were earlier trials. Once it repeats one, every new draw runs.
    """
    count = known.total()
    skipped: list[object] = []
    for config in draws:
        if _take(config, known):
            yield from skipped
            yield from (other for other in draws if not _take(other, known))
            return
        if len(skipped) < count:
            skipped.append(config)
        else:
            yield config
    if len(skipped) < count:  # Too short to be the same search, so run all.
        yield from skipped
    elif skipped:
        notice(
            "The search gave none of its earlier configurations again, so it was taken for a "
            f"random one, and moved past {plural(count, 'configuration')}. To run all, pass a list."
        )


def _is_random(search: Iterable[Any], first: list[object]) -> bool:
    """Whether the search starts differently on each reading, as a sampler without a seed does."""
    if isinstance(search, Sequence):
        return False
    try:
        twin = copy.deepcopy(search)  # Reading the original twice might use it up.
    except Exception:
        return False
    return list(map(_key, islice(twin, len(first)))) != list(map(_key, first))


def _take(config: object, known: Counter[Hashable]) -> bool:
    """Remove one match of ``config`` from ``known``, and return whether there was one.

    Each earlier trial matches only once, since a search may repeat a configuration on purpose.
    """
    if not known or (key := _key(config)) not in known:
        return False
    known[key] -= 1
    if not known[key]:
        del known[key]
    return True


def _key(value: object) -> Hashable:
    """A key that is equal for a value and its copy from a journal, even without ``__eq__``."""
    value = plain(value)
    if type(value) in _ATOMS:
        return hex(value) if type(value) is int else repr(value)
    if isinstance(value, Mapping):
        return frozenset((_key(name), _key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, FunctionType) and "<" in value.__qualname__:
        return _key_of_nameless(value)
    if isinstance(value, type | FunctionType):
        return value.__module__, value.__qualname__
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _key(value.co_consts)
    return fingerprint([value])


def _key_of_nameless(function: FunctionType) -> Hashable:
    """The key of a lambda or a closure: its code and bound values, since its name is not unique."""
    bound = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            bound.append(cell.cell_contents)
    return _key(function.__code__), _key(list(filter(_is_comparable, bound)))


def _is_comparable(value: object) -> bool:
    """Whether a bound value can go into a function's key.

    A list or an object in a closure may have changed since, or may hold the function itself.
    """
    if type(value) is tuple:
        return all(map(_is_comparable, value))
    return type(plain(value)) in _ATOMS or is_table(value)
