"""Describes the installed package's public API, and compares it with that of a release.

A description is a tree of dicts whose leaves are facts. `breaks` says which facts may change.
Nothing here imports a private module, so the same code describes every release.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
from importlib.metadata import entry_points
from typing import Generic, Protocol

import click
import dask.config
import yaml
from clusters import TESTS

import dask_gang
import dask_gang.trials

#: One folder for each release, as ``record_release.py`` wrote it.
RELEASES = sorted((TESTS / "samples").glob("release-*"))

#: Python or Jupyter calls these, so only their presence matters.
SPECIAL_METHODS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__await__"),
    *("__iter__", "__next__", "__aiter__", "__anext__", "__len__", "__getitem__"),
    *("_repr_html_", "_repr_svg_"),
}
#: Users get instances of these from the package and never construct one.
MADE_BY_THE_PACKAGE = {"Gang", "Rank", "Trial", "TrialHandle", "Policy", "Decision", "TrialStatus"}


def recorded(release, section):
    return yaml.safe_load((release / "api.yaml").read_text())[section]


# Comparing


def breaks(old, new, path=()):
    """List the ways in which ``new`` fails a program that was written against ``old``.

    Dicts and lists may grow, and a signature may gain optional parameters. Any other fact must
    stay as it is.
    """
    where = " > ".join(map(str, path))
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key, fact in old.items():
            if key in new:
                found += breaks(fact, new[key], (*path, key))
            else:
                found.append(" > ".join(map(str, (*path, key))) + " is gone")
        return found
    if isinstance(old, list) and isinstance(new, list):
        return [f"{where} has lost {item}" for item in old if item not in new]
    if is_signature(old) and is_signature(new):
        same = accepts_the_same_calls(parameters(old), parameters(new))
    else:
        same = type(old) is type(new) and old == new
    return [] if same else [f"{where} was {old!r} and is now {new!r}"]


def is_signature(fact):
    return isinstance(fact, str) and fact.startswith("(")


@dataclasses.dataclass
class Parameter:
    kind: str
    #: The name by which a caller can give it, if any.
    keyword: str | None
    #: The index at which a caller can give it, if any.
    position: int | None
    #: As source text. None if the caller must give it.
    default: str | None


def parameters(signature):
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = []
    for position, (argument, default) in enumerate(zip(positional, defaults, strict=True)):
        keyword = argument.arg if argument in arguments.args else None
        found.append(Parameter("positional", keyword, position, default and ast.unparse(default)))
    if arguments.vararg:
        found.append(Parameter("*", None, len(positional), "()"))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(Parameter("keyword", argument.arg, None, default and ast.unparse(default)))
    if arguments.kwarg:
        found.append(Parameter("**", None, None, "{}"))
    return found


def accepts_the_same_calls(old, new):
    added = {(p.kind, p.keyword, p.position): p for p in new}
    for before in old:
        after = added.pop((before.kind, before.keyword, before.position), None)
        if after is None or before.default not in (None, after.default):
            return False
    return all(parameter.default is not None for parameter in added.values())


# Describing objects


class Source(str):
    """A default that `inspect.Signature` prints without quotes."""

    __repr__ = str.__str__


def signature_of(function, drop_self=False):
    """The signature without annotations. A default that is no literal becomes ``...``."""
    plain = []
    for parameter in list(inspect.signature(function).parameters.values())[drop_self:]:
        default = parameter.default
        if default is not parameter.empty:
            try:
                ast.literal_eval(repr(default))
            except (ValueError, SyntaxError):
                default = Source("...")
        plain.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(plain))


def kind_of(value):
    """What a program can do with a value, in the same words for Python and for JSON."""
    for kind in (bool, str, list, tuple, dict):
        if isinstance(value, kind):
            return kind.__name__
    return "None" if value is None else "number" if isinstance(value, int | float) else "object"


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "dask_gang"


def bases_of(cls):
    """The classes that a program can name in ``isinstance`` or ``except``."""
    found = ["dataclass"] if dataclasses.is_dataclass(cls) else []
    for base in cls.__mro__[1:]:
        if is_ours(base):
            if issubclass(base, BaseException):
                found.append(base.__name__)
        elif base not in (object, BaseException, Generic, Protocol):
            found.append(f"{base.__module__.partition('.')[0]}.{base.__name__}")
    return [name.removeprefix("builtins.") for name in found]


def describe(thing, inherited=True):
    """The public face of a function, a class or an instance.

    A recording leaves out what is ``inherited`` from Python or Dask, as that differs between their
    versions. A check includes it, so that a method may move to a base class.
    """
    if inspect.isroutine(thing):
        return signature_of(thing)
    is_class = inspect.isclass(thing)
    cls = thing if is_class else type(thing)
    facts = {"is a": bases} if (bases := bases_of(cls)) else {}
    if is_class and issubclass(cls, enum.Enum):
        return {**facts, "values": {member.name: member.value for member in cls}}
    if is_class:
        if cls.__name__ not in MADE_BY_THE_PACKAGE and not issubclass(cls, BaseException):
            facts["call"] = signature_of(cls)
    elif callable(thing):
        facts["call"] = signature_of(thing)

    for name in dir(thing):
        owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
        if not (inherited or is_ours(owner)):
            continue
        if name in SPECIAL_METHODS:
            facts.setdefault("supports", []).append(name)
        elif name.startswith("_") or not hasattr(thing, name):
            continue
        elif inspect.isroutine(value := getattr(thing, name)):
            if inspect.isfunction(value) or inspect.ismethod(value):
                unbound = is_class and inspect.isfunction(inspect.getattr_static(cls, name))
                facts[f".{name}"] = signature_of(value, drop_self=unbound)
        elif not is_class:
            facts[f".{name}"] = kind_of(value)
        elif isinstance(value, str | int):
            facts[f".{name}"] = value
    return facts


# The parts of the API that can be seen without a cluster


#: The public modules that need other libraries.
GLUE = ("xgboost", "lightgbm", "lightning", "transformers", "sklearn")


def glue(inherited=True):
    return exports(inherited, [importlib.import_module(f"dask_gang.{name}") for name in GLUE])


def exports(inherited=True, modules=(dask_gang, dask_gang.trials)):
    return {
        f"{module.__name__}.{name}": describe(getattr(module, name), inherited)
        for module in modules
        for name in module.__all__
    } | {"dask_gang.__version__": kind_of(dask_gang.__version__)}


def commands():
    (entry,) = {e for e in entry_points(group="dask_cli") if e.name == "gang"}
    found = {}
    for name, command in entry.load().commands.items():
        facts = found[f"dask gang {name}"] = {}
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        for number, argument in enumerate(arguments, 1):
            count = "any number" if argument.nargs == -1 else argument.nargs
            need = "required" if argument.required else "optional"
            facts[f"argument {number}"] = f"{need}, takes {count}"
        for option in command.params:
            if isinstance(option, click.Option):
                facts.update(dict.fromkeys(option.opts, describe_option(option)))
        # A new required parameter would break every existing use of the command.
        facts["required parameters"] = sum(parameter.required for parameter in command.params)
    return found


def describe_option(option):
    if option.is_flag:
        return "flag"
    default = option.to_info_dict()["default"]
    return option.type.name + ("" if default is None else f", by default {default}")


def settings():
    def flatten(path, value):
        if not isinstance(value, dict) or not value:
            return {path: value}
        return {k: v for key in value for k, v in flatten(f"{path}.{key}", value[key]).items()}

    return flatten("gang", dask.config.merge(*dask.config.defaults)["gang"])
