"""What tells one run from another: its code, its plain values and its files of settings.

A run folder keeps these *facts*, so that a different run does not resume it. They must be the same
whenever an unchanged script runs again, so whatever cannot be compared for certain is left out.
Text is kept only as a hash, since it may be a password.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import datetime
import decimal
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import json
import os
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import psutil

from dask_gang._jobs import sources
from dask_gang._reports.values import plain
from dask_gang._text import clip

#: A container with more items than this in all, or nested deeper, is one fact, not one for each.
_NAMED_ITEMS, _NAMED_LEVELS = 300, 4
#: Values that are nested deeper than this are not compared.
_DEEPEST = 20
_HASHED = "#"
#: Files of these kinds are compared if a run names them. Others, such as JSON, are often outputs.
_SETTINGS, _SCRIPTS = (".yaml", ".yml", ".toml"), (".py", ".sh")


def describe(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], folder: Path = Path()
) -> dict[str, str]:
    """Facts about ``fn(rank, *args, **kwargs)``, each under a name that an error can show.

    ``folder`` has the files and modules that the ranks find in their present directory.
    """
    facts: dict[str, str] = {}
    try:
        bound = inspect.signature(fn).bind(None, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:]) or {"": (args, kwargs)}
    except (TypeError, ValueError):  # The ranks will raise that, or ``fn`` has no signature.
        arguments = {"": (args, kwargs)}
    if isinstance(fn, functools.partial):  # Python flattens a partial of a partial.
        arguments.update({**fn.keywords, "of partial": fn.args, **arguments})
        fn = fn.func
    if inspect.ismethod(fn) or not inspect.isroutine(fn):
        owner = getattr(fn, "__self__", fn)
        arguments["self"] = getattr(owner, "__dict__", None)
    is_function = inspect.isroutine(fn) or _is_function(fn)
    code = getattr(fn, "__func__", fn) if is_function else type(fn)
    facts["the function"] = getattr(code, "__name__", "")
    finder = _Finder(facts, code, folder)
    finder.add_code(code)
    for name, value in arguments.items():
        finder.add(f"the argument {name}".rstrip(), value)
    own = getattr(code, "__module__", None)
    return facts | _modules(sources.own_modules(finder.modules, [folder.absolute()], skip=[own]))


def describe_program(words: Sequence[str], folder: Path) -> dict[str, str]:
    """Facts about a command that runs in ``folder``, as far as this machine has its files."""
    facts = {"the function": "a program", "the command": _hashed(repr(list(words)))}
    folders, modules = [folder], []
    for before, word in itertools.pairwise(["", *words]):
        name = word.rpartition("=")[2]  # As in --config=a.yaml.
        if before == "-m":
            modules += [word, f"{word}.__main__"]
        elif source := _read(folder / name, _SCRIPTS + _SETTINGS):
            _note(facts, f"the file {Path(name).name}", _hashed(source.digest))
            folders.insert(0, (folder / name).parent)
            modules += source.imports
    return facts | _modules(sources.own_modules(modules, folders))


def _note(facts: dict[str, str], name: str, fact: str) -> None:
    """Add a fact. Several lambdas, closure variables or files may have one name, and share one."""
    if (known := facts.setdefault(name, fact)) != fact:
        facts[name] = _hashed(known + fact)


def _modules(digests: Mapping[str, str]) -> dict[str, str]:
    return {f"the module {name}": _hashed(digest) for name, digest in digests.items()}


def _read(file: Path, suffixes: Sequence[str]) -> sources.Source | None:
    with suppress(OSError, ValueError):  # The text may be no path at all.
        if file.suffix in suffixes and file.is_file():
            return sources.read(file)
    return None


def differences(stored: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    """Describe each fact that differs. A fact that only one side has is no difference."""

    def words(name: str) -> str:
        if _HASHED in (stored[name][:1], present[name][:1]):
            return f"{name} differs"
        return f"{name} was {stored[name]} and is {present[name]}"

    return [words(name) for name in present if stored.get(name, present[name]) != present[name]]


class _Finder:
    """Collects facts by following names into the functions and classes of ``called``'s module.

    That module is not hashed whole, since it usually also has the call with the gang's options.
    """

    def __init__(self, facts: dict[str, str], called: Any, folder: Path) -> None:
        #: The names of the other modules whose code is used.
        self.modules: set[str] = set()
        self._facts, self._folder = facts, folder
        self._module = getattr(called, "__module__", None)
        #: The function whose defaults are among the arguments, unless those override them.
        self._called = inspect.unwrap(called)
        self._seen: set[int] = set()

    def add(self, name: str, value: object, level: int = 0) -> None:
        if inspect.isclass(value) or _is_function(value):
            self._note(name, clip(getattr(value, "__name__", ""), 100))
            self._follow(value)
            return
        if inspect.ismodule(value) and "." in value.__name__:
            self.modules.add(value.__name__)  # `_referred_to` sees only "a.b" of "a.b.function".
        if isinstance(value, str | Path) and (file := _read(self._folder / value, _SETTINGS)):
            self._note(f"the file of {name}", _hashed(file.digest))
        self._follow(type(value))
        items = None if _is_long(value) else _items(value)
        if items is not None and level < _NAMED_LEVELS:
            self._note(name, _hashed(repr(sorted(items))))
            for key, item in items.items():
                self.add(name + key, item, level + 1)
        elif (text := _text(value)) is not None:
            is_shown = value is None or isinstance(plain(value), Real)
            self._note(name, clip(text, 100) if is_shown else _hashed(text))

    def _follow(self, thing: Any) -> None:
        if (module := getattr(thing, "__module__", None)) == self._module:
            self.add_code(thing)
        elif isinstance(module, str):
            self.modules.add(module)

    def add_code(self, thing: Any) -> None:
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if inspect.isclass(thing):
            for base in thing.__bases__:
                self._follow(base)
            for key, member in vars(thing).items():
                function = member.fget if isinstance(member, property) else member
                if _is_function(function):
                    self._follow(function)
                elif not key.startswith("_"):
                    self.add(f"{thing.__name__}.{key}", member)
            return
        if (wrapped := _wrapped(thing)) is not None:
            self.add_code(wrapped)
        # A library's decorator takes the name of the user's module, but not its globals.
        is_own = (
            wrapped is None or getattr(thing, "__globals__", {}).get("__name__") == self._module
        )
        if inspect.isfunction(thing) and is_own:
            self._add_function(thing)

    def _add_function(self, function: types.FunctionType) -> None:
        name, code = function.__qualname__, function.__code__
        if (source := _source(code)) is not None:
            self._note(f"the source of {name}", _hashed(source))
        else:  # The function was typed at a prompt, or given to ``python -c``.
            python = sys.implementation.cache_tag
            self._note(f"the {python} code of {name}", _hashed(_bytecode(code)))
        for inner in _codes(code):
            self.modules.update(sources.imports_of_code(inner))
        for key, value in _referred_to(
            function, with_defaults=function is not self._called
        ).items():
            self.add(f"the value of {key}", value)

    def _note(self, name: str, fact: str) -> None:
        _note(self._facts, name, fact)


def _is_function(value: object) -> bool:
    """True also for static and class methods, and for a function behind ``functools.cache``."""
    return inspect.isfunction(value) or inspect.isfunction(_wrapped(value))


def _wrapped(value: object) -> object:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _referred_to(function: types.FunctionType, with_defaults: bool) -> dict[str, object]:
    """A function's defaults, closure and globals, and what it reads from the user's modules."""
    code, found = function.__code__, dict[str, object]()
    if with_defaults:
        names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        found.update(zip(names[::-1], defaults[::-1], strict=False))
        found.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell has no value yet.
            found[name] = cell.cell_contents
    for inner in _codes(code):
        # co_names would also have attributes, so that rank.size would stand for a global "size".
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for step, after in itertools.pairwise(steps):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                value = found[step.argval] = function.__globals__[step.argval]
                is_read = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if is_read and _is_users_module(value) and after.argval in vars(value):
                    found[f"{step.argval}.{after.argval}"] = vars(value)[after.argval]
    return found


def _codes(code: types.CodeType) -> list[types.CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    codes = [code]
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return codes


def _is_users_module(value: object) -> bool:
    """Installed modules are left out, since their values vary, as ``tempfile.tempdir`` does."""
    file = vars(value).get("__file__") if inspect.ismodule(value) else None
    return isinstance(file, str) and not sources.is_installed(Path(file))


def _bytecode(code: types.CodeType) -> str:
    constants = [_bytecode(c) if inspect.iscode(c) else _text(c) for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _source(code: types.CodeType) -> str | None:
    """A function's syntax tree as text, or None without a source. A lambda's is just its own."""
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
    return repr(sources.outline(found)) if found else None


_parsed = functools.lru_cache(maxsize=4)(ast.parse)


def _is_long(value: object) -> bool:
    """Whether a container has too many items to name each, counting those of nested ones."""
    found = [value]
    for one in found:
        if isinstance(one, list | tuple | dict):
            if len(found) + len(one) > _NAMED_ITEMS:
                return True
            found += one.values() if isinstance(one, dict) else one
    return False


def _items(value: object) -> dict[str, object] | None:
    """The parts of a plain container, each under what follows its name, such as ``[0]``."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return {f".{key}": item for key, item in vars(value).items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f".{f.name}": getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, list | tuple):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, dict | types.MappingProxyType) and None not in (
        keys := [_text(key) for key in value]
    ):
        return {f"[{key}]": item for key, item in zip(keys, value.values(), strict=True)}
    return None


def _text(value: object, around: tuple[int, ...] = ()) -> str | None:
    """Text that is the same for equal values in any process, or None if there is no such text.

    ``around`` has the ids of the enclosing containers, to stop at a cycle.
    """
    if getattr(type(value), "__module__", "") == "numpy" and getattr(value, "shape", None) == ():
        value = plain(value)
    if _is_now(value):
        return None
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if value is None or isinstance(value, bool | complex | range | datetime.timedelta):
        return repr(value)
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        return str(int(value)) if abs(int(value)) < 10**100 else hex(int(value))
    if isinstance(value, float | decimal.Decimal | datetime.date):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return repr(str(value))
    if id(value) in around or len(around) >= _DEEPEST:
        return None
    around += (id(value),)
    if _is_long(value):
        with suppress(TypeError, ValueError, RecursionError):  # JSON is many times quicker.
            return json.dumps(value, sort_keys=True, default=lambda item: _text(item, around))
    if isinstance(value, set | frozenset):
        return repr(sorted(_text(item, around) or "?" for item in value))
    if (items := _items(value)) is not None:
        return repr(sorted((key, _text(item, around) or "?") for key, item in items.items()))
    return None


def _is_now(value: object) -> bool:
    """Whether a value is a time that this process has read, which differs in every run."""
    if isinstance(value, datetime.datetime):
        with suppress(OverflowError, OSError, ValueError):
            value = value.timestamp()
    if not isinstance(value, int | float):
        return False
    age = time.time() - _process_start() + 2
    # The monotonic clocks give small numbers, so a value matches them only if it has more decimals
    # than anybody would type.
    is_fine = isinstance(value, float) and value > 1 and round(value, 4) != value
    clocks = (time.time, time.monotonic, time.perf_counter) if is_fine else (time.time,)
    return any(0 <= clock() - value <= age for clock in clocks) if abs(value) < 1e12 else False


@functools.cache
def _process_start() -> float:
    return psutil.Process().create_time()


def _hashed(text: str) -> str:
    return _HASHED + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
