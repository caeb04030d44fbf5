"""What tells one run from another: its function's name and source, and its plain values.

A folder keeps this, so that it is not resumed by a different run. It must come out the same
whenever an unchanged script runs again, so whatever cannot be compared for certain is left out.
Text is kept only as a hash, since it may be a password.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import datetime
import dis
import enum
import functools
import hashlib
import inspect
import os
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import psutil

from dask_gang._reports.values import plain
from dask_gang._text import clip

#: A container of more items, or one that lies deeper, is one value, and no item of it is named.
_NAMED_ITEMS, _NAMED_LEVELS = 100, 4
#: What lies deeper than this is not compared.
_DEEPEST = 20
_HASHED = "#"


def describe(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """Facts about ``fn(rank, *args, **kwargs)``, each under a name that an error can show."""
    facts: dict[str, str] = {}
    try:
        bound = inspect.signature(fn).bind(None, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:]) or {"": (args, kwargs)}
    except (TypeError, ValueError):  # The ranks will say so, or it has no signature.
        arguments = {"": (args, kwargs)}
    if isinstance(fn, functools.partial):  # Python flattens a partial of a partial.
        arguments.update({**fn.keywords, "of partial": fn.args, **arguments})
        fn = fn.func
    if inspect.ismethod(fn) or not inspect.isroutine(fn):
        owner = getattr(fn, "__self__", fn)
        arguments["self"] = getattr(owner, "__dict__", None)
    fn = inspect.unwrap(fn)
    code = getattr(fn, "__func__", fn) if inspect.isroutine(fn) else type(fn)
    facts["the function"] = getattr(code, "__name__", "")
    finder = _Finder(facts, getattr(code, "__module__", None))
    finder.add_code(code)
    for name, value in arguments.items():
        finder.add(f"the argument {name}".rstrip(), value)
    return facts


def differences(stored: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    """In words. What only one of the two knows is no difference."""

    def words(name: str) -> str:
        if _HASHED in (stored[name][:1], present[name][:1]):
            return f"{name} differs"
        return f"{name} was {stored[name]} and is {present[name]}"

    return [words(name) for name in present if stored.get(name, present[name]) != present[name]]


class _Finder:
    """Follows names into the functions and classes of one module, which is the user's own."""

    def __init__(self, facts: dict[str, str], module: str | None) -> None:
        self._facts = facts
        self._module = module
        self._seen: set[int] = set()

    def add(self, name: str, value: object, level: int = 0) -> None:
        if inspect.isfunction(value) or inspect.isclass(value):
            self._facts[name] = clip(value.__name__, 100)
            if value.__module__ == self._module:
                self.add_code(inspect.unwrap(value))
            return
        items = _items(value)
        if items is not None and len(items) <= _NAMED_ITEMS and level < _NAMED_LEVELS:
            self._facts[name] = _hashed(repr(sorted(items)))
            for key, item in items.items():
                self.add(name + key, item, level + 1)
        elif (text := _text(value)) is not None:
            is_shown = value is None or isinstance(plain(value), Real)
            self._facts[name] = clip(text, 100) if is_shown else _hashed(text)

    def add_code(self, thing: Any) -> None:
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if inspect.isclass(thing):
            for key, member in vars(thing).items():
                if inspect.isfunction(function := getattr(member, "__func__", member)):
                    self.add_code(function)
                elif not key.startswith("_"):
                    self.add(f"{thing.__name__}.{key}", member)
        elif inspect.isfunction(thing):
            if (source := _source(thing.__code__)) is not None:
                self._facts[f"the source of {thing.__qualname__}"] = _hashed(source)
            for key, value in _referred_to(thing):
                self.add(f"the value of {key}", value)


def _referred_to(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
        # co_names would also have attributes, so that rank.size would stand for a global "size".
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                yield step.argval, function.__globals__[step.argval]


def _source(code: types.CodeType) -> str | None:
    """Without comments or layout, and for a lambda without the rest of its line."""
    try:
        tree = _parsed("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError, ValueError):
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    return "\n".join(map(ast.unparse, found)) or None


_parsed = functools.lru_cache(maxsize=4)(ast.parse)


def _items(value: object) -> dict[str, object] | None:
    """The parts of a plain container, each under what follows its name, such as ``[0]``."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return {f".{key}": item for key, item in vars(value).items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f".{f.name}": getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, dict) and None not in (keys := [_text(key) for key in value]):
        return {f"[{key}]": item for key, item in zip(keys, value.values(), strict=True)}
    return None


def _text(value: object, around: tuple[int, ...] = ()) -> str | None:
    """The same for equal values in any process. None if it cannot be compared.

    ``around`` has the ids of the containers that it is in.
    """
    if getattr(type(value), "__module__", "") == "numpy" and getattr(value, "shape", None) == ():
        value = plain(value)
    if _is_now(value):
        return None
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | bytes | complex | range | datetime.timedelta):
        return repr(value)
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        return str(int(value)) if abs(int(value)) < 10**100 else hex(int(value))
    if isinstance(value, float | datetime.date):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return repr(str(value))
    if id(value) in around or len(around) >= _DEEPEST:
        return None
    around += (id(value),)
    if isinstance(value, set | frozenset):
        return repr(sorted(_text(item, around) or "?" for item in value))
    if (items := _items(value)) is not None:
        return repr(sorted((key, _text(item, around) or "?") for key, item in items.items()))
    return None


def _is_now(value: object) -> bool:
    """Whether it is a reading of the clock in this process, which differs in every run."""
    if isinstance(value, datetime.datetime):
        with suppress(OverflowError, OSError, ValueError):
            value = value.timestamp()
    return isinstance(value, int | float) and _process_start() - 2 <= value <= time.time()


@functools.cache
def _process_start() -> float:
    return psutil.Process().create_time()


def _hashed(text: str) -> str:
    return _HASHED + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
