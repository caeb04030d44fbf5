"""The arguments that say whether users' code runs on a thread or in a process, checked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from dask_gang import _arguments
from dask_gang._errors import add_note
from dask_gang._runtime import settings


class Isolation(NamedTuple):
    kind: str = "thread"
    env: Mapping[str, str] = {}
    ranks_per_worker: int = 1


THREADS = Isolation()
NEEDS_PROCESS = 'This code ran on a thread of its worker, and needs isolation="process".'


def check_isolation(
    isolation: object, env: object = None, ranks_per_worker: object = 1
) -> Isolation:
    if isolation is None:
        isolation = settings.ISOLATION.get()
    if not isinstance(isolation, str) or isolation not in ("thread", "process"):
        raise ValueError(
            f'isolation must be "thread" or "process", not {_arguments.shown(isolation)}'
        )
    variables = _check_env(env)
    ranks = _arguments.whole_number(ranks_per_worker, "ranks_per_worker", minimum=1)
    if isolation == "thread" and variables:
        raise ValueError('env needs isolation="process": threads share their worker\'s variables')
    if isolation == "thread" and ranks > 1:
        raise ValueError('ranks_per_worker needs isolation="process"')
    return Isolation(isolation, variables, ranks)


def _check_env(env: object) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise TypeError(
            f"env must map names to values, such as {{'OMP_NUM_THREADS': '4'}}, not {env!r}"
        )
    variables = {}
    for name, value in env.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in env must be strings, not {name!r}")
        if not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of an environment variable")
        # Programs disagree on how to spell a boolean.
        if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike):
            raise TypeError(f"env[{name!r}] must be a string, a number or a path, not {value!r}")
        variables[name] = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
        if "\0" in variables[name]:
            raise ValueError(f"env[{name!r}] contains a null character")
    return variables


def explain_thread_limit(error: BaseException) -> None:
    """If only a process can do what has raised ``error``, say so in its message."""
    if isinstance(error, SystemExit):
        add_note(error, NEEDS_PROCESS)  # Its argument is its exit code.
        return
    limits = ("only works in main thread", "daemonic processes are not allowed to have children")
    text = error.args[0] if len(error.args) == 1 else None
    if isinstance(text, str) and any(limit in text for limit in limits):
        error.args = (f"{text.removesuffix(f'. {NEEDS_PROCESS}')}. {NEEDS_PROCESS}",)
