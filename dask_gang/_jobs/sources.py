"""Hashes the user's own modules, by following imports through source files. Nothing is imported.

A job's folder and a search's cache use these hashes to notice that code has changed. Comments and
layout do not count, and a hash is the same on every version of Python.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import itertools
import re
import site
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import NamedTuple

#: What settings are called. A run may write any other file, which must not keep it from resuming.
_SETTINGS = "(conf|configs?|configuration|cfg|settings|params)"
_SETTINGS_PATH = re.compile(rf"(^|/){_SETTINGS}(/[^/]+|[-_.][^/]*)?\.(ya?ml|toml)$", re.IGNORECASE)
_SETTINGS_NAME = re.compile(rf"(^-*|[ .']){_SETTINGS}([-_]?(file|path))?\W*$", re.IGNORECASE)


class Source(NamedTuple):
    digest: str
    #: The names that may be imported modules, also inside functions. Relative ones begin with dots.
    imports: Sequence[str]
    #: The strings in the code that name a file of settings.
    settings: Sequence[str] = ()


def own_code(
    names: Iterable[str], folders: Sequence[Path] = (), skip: Collection[str | None] = ()
) -> dict[str, str]:
    """Hash the user's modules among ``names`` and their imports, and the settings that they name.

    The keys are such as "the module a.b" and "the file c.yaml". Installed modules are left out.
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
        found[f"the module {name}"] = (source := read(file)).digest
        found |= named_files(source.settings, [*(folders or [Path()]), file.parent])
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        waiting.append(name.rpartition(".")[0])  # Importing a module runs its package first.
        for other in source.imports:
            with suppress(ImportError):  # A relative import may point outside the package.
                waiting.append(resolve_name(other, package))
    return found


def is_settings(text: str, name: str = "") -> bool:
    """Whether ``text`` is the path of a YAML or TOML file that is clearly an input.

    Its own name or its folder's must say so, or the ``name`` of the option or variable that has it.
    """
    if not text.endswith((".yaml", ".yml", ".toml")):
        return False
    return bool(_SETTINGS_PATH.search(text) or _SETTINGS_NAME.search(name))


def named_files(texts: Iterable[str], folders: Sequence[Path]) -> dict[str, str]:
    """A hash for each of ``texts`` that is the path of a file in one of ``folders``."""
    found: dict[str, str] = {}
    for text, folder in itertools.product(texts, folders):
        with suppress(OSError, ValueError):  # The text may be no path at all.
            if (folder / text).is_file():
                found.setdefault(f"the file {text}", read(folder / text).digest)
    return found


def file_of(name: str, folders: Sequence[Path] = ()) -> Path | None:
    spec = _find(name, folders)
    return Path(spec.origin) if spec and spec.origin and Path(spec.origin).is_file() else None


def is_installed(file: Path) -> bool:
    """True also for another environment's libraries, as Spack or Nix put on ``PYTHONPATH``."""
    return "site-packages" in file.parts or any(map(file.is_relative_to, _libraries()))


def read(file: Path) -> Source:
    """A file that is not Python, such as a compiled extension, is hashed as it is."""
    data = file.read_bytes()
    with suppress(SyntaxError, ValueError, RecursionError):
        if file.suffix == ".py":
            return _parse(data)
    return Source(hashlib.sha256(data).hexdigest(), ())


def outline(node: object) -> object:
    """A syntax tree as plain values. What ``ast.dump`` gives differs between Pythons.

    The options in a call of ``submit_gang`` are left out, since they are no difference to a run.
    """
    if isinstance(node, ast.Call) and _last_name(node.func) == "submit_gang":
        return outline([*node.args, *(one for one in node.keywords if one.arg == "kwargs")])
    if isinstance(node, ast.AST):
        fields = [(name, field) for name, field in ast.iter_fields(node) if field not in (None, [])]
        return type(node).__name__, {name: outline(field) for name, field in fields}
    return list(map(outline, node)) if isinstance(node, list) else node


def _last_name(node: ast.expr) -> str | None:
    return getattr(node, "attr", getattr(node, "id", None))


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
    tree, imports, settings = ast.parse(data), list[str](), list[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            prefix = f"{base}." if node.module else base
            imports += [base, *(prefix + alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            settings += [node.value] if is_settings(node.value) else []
    return Source(hashlib.sha256(ascii(outline(tree)).encode()).hexdigest(), imports, settings)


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
