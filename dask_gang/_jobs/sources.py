"""Hashes the user's own modules, by following imports through source files. Nothing is imported.

A job's folder and a search's cache use these hashes to notice that code has changed. Comments and
layout do not count, and a hash is the same on every version of Python.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import site
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import NamedTuple


class Source(NamedTuple):
    digest: str
    #: The names that may be imported modules, also inside functions. Relative ones begin with dots.
    imports: Sequence[str]


def own_modules(
    names: Iterable[str], folders: Sequence[Path] = (), skip: Collection[str | None] = ()
) -> dict[str, str]:
    """A hash for each module that is not installed, among ``names`` and all that those import.

    Modules are looked for in ``folders`` before ``sys.path``. Those in ``skip`` are not followed.
    """
    found: dict[str, str] = {}
    waiting, seen = list(names), {"__main__", *skip}
    for name in waiting:
        if name in seen or name.partition(".")[0] in ("dask_gang", ""):
            continue
        seen.add(name)
        if (file := file_of(name, folders)) is None or is_installed(file):
            continue
        found[name], imports = read(file)
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        waiting.append(name.rpartition(".")[0])  # Importing a module runs its package first.
        for other in imports:
            with suppress(ImportError):  # A relative import may point outside the package.
                waiting.append(resolve_name(other, package))
    return found


def file_of(name: str, folders: Sequence[Path] = ()) -> Path | None:
    spec = _find(name, folders)
    return Path(spec.origin) if spec and spec.origin and Path(spec.origin).is_file() else None


def is_installed(file: Path) -> bool:
    return any(map(file.is_relative_to, _libraries()))


def read(file: Path) -> Source:
    """A file that is not Python, such as a compiled extension, is hashed as it is."""
    data = file.read_bytes()
    with suppress(SyntaxError, ValueError):
        if file.suffix == ".py":
            return _parse(data)
    return Source(hashlib.sha256(data).hexdigest(), ())


def outline(node: object) -> object:
    """A syntax tree as plain values. What ``ast.dump`` gives differs between Pythons."""
    if isinstance(node, ast.AST):
        fields = [(name, field) for name, field in ast.iter_fields(node) if field not in (None, [])]
        return type(node).__name__, {name: outline(field) for name, field in fields}
    return list(map(outline, node)) if isinstance(node, list) else node


def imports_of_code(code: CodeType) -> Iterator[str]:
    """The names that one function's own statements import, for when its file is not followed."""
    base = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (base := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{base}.{instruction.argval}"


@functools.lru_cache(maxsize=1024)  # A sweep submits many jobs with the same code.
def _parse(data: bytes) -> Source:
    tree, imports = ast.parse(data), list[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            prefix = f"{base}." if node.module else base
            imports += [base, *(prefix + alias.name for alias in node.names)]
    return Source(hashlib.sha256(ascii(outline(tree)).encode()).hexdigest(), imports)


def _find(name: str, folders: Sequence[Path]) -> ModuleSpec | None:
    """Like ``find_spec``, which however imports the packages of a dotted name."""
    parent, _, last = name.rpartition(".")
    if parent:
        package = _find(parent, folders)
        places = list((package and package.submodule_search_locations) or ())
        return PathFinder.find_spec(last, places)
    near = PathFinder.find_spec(name, list(map(str, folders)))
    if near is not None and near.origin is not None:
        return near
    # As in an import, a folder without __init__.py comes after any real module of its name.
    with suppress(ImportError, ValueError):
        if (far := find_spec(name)) is not None and (near is None or far.origin is not None):
            return far
    return near


@functools.cache
def _libraries() -> list[str]:
    return [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
