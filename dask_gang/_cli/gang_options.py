"""The options of a gang as flags of ``dask gang run``."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import click

from dask_gang._arguments import Duration
from dask_gang._spec import OPTIONS, TYPES

#: There is no flag for ``isolation``, because a program always has a process of its own.
_NAMES = [name for name in OPTIONS if name != "isolation"]


def _pairs(context: click.Context, option: click.Parameter, words: tuple[str, ...]) -> Any:
    for word in words:
        if "=" not in word:
            raise click.BadParameter(f"expected {option.metavar}, not {word!r}")
    return dict(word.split("=", 1) for word in words)


def _amounts(context: click.Context, option: click.Parameter, words: tuple[str, ...]) -> Any:
    pairs = _pairs(context, option, words).items()
    return {name: click.FLOAT.convert(text, option, context) for name, text in pairs} or None


#: Click's settings for an option of each type. Any other type is text.
_SPELLINGS: dict[object, dict[str, Any]] = {
    bool: {"is_flag": True},
    int: {"type": click.IntRange(min=1)},
    int | None: {"type": click.IntRange(min=1)},
    float: {"type": float},
    str | os.PathLike[str] | None: {"metavar": "DIRECTORY"},
    Duration | None: {"metavar": "TIME"},
    Mapping[str, float] | None: {"multiple": True, "metavar": "NAME=AMOUNT", "callback": _amounts},
    Mapping[str, object] | None: {"multiple": True, "metavar": "NAME=VALUE", "callback": _pairs},
    Iterable[str | int] | str | None: {
        "multiple": True,
        "metavar": "WORKER",
        "callback": lambda context, option, words: words or None,
    },
}


def flag_of(name: str) -> str:
    # --timeout is taken: it limits the connection, as in the other commands.
    return "--wait" if name == "timeout" else f"--{name.replace('_', '-')}"


def _flag(name: str) -> click.Option:
    option, spelling = OPTIONS[name], _SPELLINGS.get(TYPES[name], {})
    default = {} if option.default is None else {"default": option.default}
    return click.Option([flag_of(name), f"gang_{name}"], help=option.meaning, **default, **spelling)


FLAGS = [_flag(name) for name in _NAMES]


def take(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `FLAGS`, and return them as options of `reserve`."""
    return {name: given.pop(f"gang_{name}") for name in _NAMES}
