"""The options of a gang. Each is declared here once, with its type, default, check and meaning.

The signatures and docstrings of `reserve`, `submit_gang` and `TrialRunner`, the flags of
``dask gang run`` and the manual's table are all made from these declarations. A spec is a typed
dict, since only that shows keyword arguments to type checkers, and a message carries it as it is.
This module is in a layer below the leases, since a lease keeps its spec.
"""

import difflib
import getpass
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_type_hints

from typing_extensions import TypedDict

from dask_gang import _archive, _arguments
from dask_gang._arguments import Duration, shown
from dask_gang._runtime import settings

F = TypeVar("F", bound=Callable[..., object])

STRATEGIES = ("pack", "spread", "strict_pack", "strict_spread")
#: What ``uses`` calls a worker's threads.
THREADS = "threads"
_MEANT_THREADS = ("thread", "threads", "nthreads", "n_threads", "num_threads")


class Option(NamedTuple):
    default: Any
    #: ``check(value, name)`` raises for a bad value, and otherwise returns it normalised.
    check: Callable[[Any, str], Any]
    meaning: str


_count = partial(_arguments.whole_number, minimum=1)


def _size(value: object, name: str) -> int:
    if isinstance(value, list | tuple | set | str):
        raise TypeError(f"size must be an integer. Did you mean reserve(workers={shown(value)})?")
    return _count(value, name)


def _workers(value: object, name: str) -> tuple[str | int, ...]:
    return _arguments.workers(value, "reserve(size)")


def _resources(value: object, name: str) -> dict[str, float]:
    return _arguments.resource_amounts(value)


def _strategy(value: object, name: str) -> str:
    if not isinstance(value, str) or value not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {shown(value)}")
    return value


def _isolation(value: object, name: str) -> str:
    if not isinstance(value, str) or value not in ("thread", "process"):
        raise ValueError(f'isolation must be "thread" or "process", not {shown(value)}')
    return value


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {shown(value)}")
    if len(value) > (most := _arguments.MAX_NAME_SIZE):
        raise ValueError(f"{name} may have {most:,} characters, not {len(value):,}")
    return value


def _account(value: object, name: str) -> str:
    if not (account := _text(value, name).strip()):
        raise ValueError(f"account must have 1 to {_arguments.MAX_NAME_SIZE:,} characters")
    return account


def _stall_timeout(value: object, name: str) -> float | None:
    if (seconds := _arguments.duration(value, name)) == 0:
        raise ValueError("stall_timeout must be above zero, or None for no limit")
    return seconds


def _idle_timeout(value: object, name: str) -> float:
    """Return infinity for no limit, since None leaves the limit to the scheduler's setting."""
    seconds = _arguments.duration(value, name)
    return math.inf if seconds is None else seconds


def _time_limit(value: object, name: str) -> float:
    if isinstance(value, str) and value.strip().lower() == "inf":
        return math.inf  # The command line has only text.
    try:
        # Dask reads a bare "h" as one hour, and "${HOURS}h" gives that if the variable is unset.
        is_unit = isinstance(value, str) and value.strip().isalpha()
        seconds = 0 if is_unit else _arguments.duration(value, name)
    except ValueError:
        seconds = 0
    if seconds == 0:
        raise ValueError(
            "time_limit must be above zero, in seconds or with one unit, such as '90m', '1.5h' or "
            f"'2d', not {shown(value)}"
        )
    return math.inf if seconds is None else seconds


def _uses(uses: object, name: str) -> dict[str, float]:
    if not isinstance(uses, Mapping) or not all(isinstance(key, str) for key in uses):
        raise TypeError(
            f"uses must map names to amounts, such as {{'threads': 2, 'GPU': 1}}, not {shown(uses)}"
        )
    share = {}
    for key, value in uses.items():
        argument = f"uses[{shown(key)}]"
        if key != THREADS and key.lower() in _MEANT_THREADS:
            raise ValueError(f"uses has {key!r}, where a worker's threads are called 'threads'")
        amount = _arguments.finite_number(value, argument)
        if key == THREADS and (amount < 1 or not amount.is_integer()):
            raise ValueError(f"{argument} must be a whole number above zero, not {shown(value)}")
        if amount < 0:
            raise ValueError(f"{argument} must be zero or more, not {shown(value)}")
        if amount >= 2**63:
            raise ValueError(f"{argument} is too large: {shown(value)}")
        if amount:
            share[key] = amount
    if not share:
        raise ValueError("uses asks for nothing. To take whole workers, leave it out.")
    return share


def _env(env: object, name: str) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(
            f"env must map names to values, such as {{'OMP_NUM_THREADS': '4'}}, not {env!r}"
        )
    variables = {}
    for key, value in env.items():
        if not isinstance(key, str):
            raise TypeError(f"the names in env must be strings, not {key!r}")
        if not key or "=" in key or "\0" in key:
            raise ValueError(f"{key!r} cannot be the name of an environment variable")
        # Programs disagree on how to spell a boolean.
        if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike):
            raise TypeError(f"env[{key!r}] must be a string, a number or a path, not {value!r}")
        variables[key] = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
        if "\0" in variables[key]:
            raise ValueError(f"env[{key!r}] contains a null character")
    return variables


class GangOptions(TypedDict, total=False):
    """All of `GangSpec` but its size, which `reserve` and `TrialRunner` take in their own ways."""

    min_size: Annotated[
        int | None,
        Option(None, _count, "Take as many workers as are free, from this many up to the size."),
    ]
    workers: Annotated[
        Iterable[str | int] | str | None,
        Option(None, _workers, "Exactly these addresses or names; with a size, any that many."),
    ]
    resources: Annotated[
        Mapping[str, float] | None,
        Option(None, _resources, "Only workers that declare these amounts. Nothing is consumed."),
    ]
    strategy: Annotated[
        str,
        Option("pack", _strategy, "pack (on few hosts), spread, strict_pack or strict_spread."),
    ]
    uses: Annotated[
        Mapping[str, float] | None,
        Option(None, _uses, "Take only this much of each member's threads and resources."),
    ]
    exclusive: Annotated[
        bool, Option(False, _arguments.flag, "Keep new ordinary tasks off the members.")
    ]
    priority: Annotated[float, Option(0, _arguments.finite_number, "Higher goes first.")]
    preemptible: Annotated[bool, Option(False, _arguments.flag, "Give way to a higher priority.")]
    account: Annotated[
        str | None,
        Option(None, _account, "Who is charged in fair order. By default the login name."),
    ]
    timeout: Annotated[
        Duration | None,
        Option(None, _arguments.duration, "Give up after waiting this long for workers."),
    ]
    fail_fast: Annotated[
        bool,
        Option(False, _arguments.flag, "Give up at once if the cluster cannot meet the request."),
    ]
    stall_timeout: Annotated[
        Duration | None,
        Option(None, _stall_timeout, "Fail a rank that has no report or collective for this long."),
    ]
    idle_timeout: Annotated[
        Duration | None,
        Option(None, _idle_timeout, "End a gang that is idle for this long while others wait."),
    ]
    time_limit: Annotated[
        Duration | None,
        Option(None, _time_limit, "End it after this long on its workers. A short one waits less."),
    ]
    isolation: Annotated[
        str | None,
        Option(None, _isolation, "Where ranks run: thread or process. By default gang.isolation."),
    ]
    env: Annotated[
        Mapping[str, object] | None, Option(None, _env, "Environment variables for the processes.")
    ]
    working_dir: Annotated[
        str | os.PathLike[str] | None,
        Option(None, _archive.take, "A folder of code, in a copy of which the processes run."),
    ]
    ranks_per_worker: Annotated[int, Option(1, _count, "How many processes a run has on a member.")]
    name: Annotated[str | None, Option(None, _text, "What the status and errors call the gang.")]


class GangSpec(GangOptions, total=False):
    """All options of a gang. After `check_spec`, every key is there and durations are seconds."""

    size: Annotated[int | None, Option(None, _size, "Any this many workers. By default all.")]


_DECLARED = {"size": None} | get_type_hints(GangSpec, include_extras=True)
TYPES: dict[str, Any] = {name: get_args(hint)[0] for name, hint in _DECLARED.items()}
OPTIONS: dict[str, Option] = {name: get_args(hint)[1] for name, hint in _DECLARED.items()}
#: The spec of a lease that is no gang.
DEFAULTS = cast("GangSpec", {name: option.default for name, option in OPTIONS.items()})


def check_spec(given: Mapping[str, object], caller: str = "reserve") -> GangSpec:
    """Check users' options, and fill in the rest. ``caller`` is the function that got them."""
    checked: dict[str, object] = {**DEFAULTS}
    for name, value in given.items():
        if (option := OPTIONS.get(name)) is None:
            meant = "".join(
                f". Did you mean {m!r}?" for m in difflib.get_close_matches(name, OPTIONS, 1)
            )
            raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}{meant}")
        if value is not option.default:
            checked[name] = option.check(value, name)
    spec = cast("GangSpec", checked)
    implied = "process" if spec["working_dir"] else None
    spec["isolation"] = spec["isolation"] or implied or settings.ISOLATION.get()
    spec["account"] = spec["account"] or _login_name()
    _check_together(spec)
    return spec


def _check_together(spec: GangSpec) -> None:
    size, least = spec["size"], spec["min_size"]
    if size is not None and least is not None and least > size:
        raise ValueError(f"min_size is {least}, but size is {size}")
    for name, count in (("size", size), ("min_size", least)):
        if count is not None and (named := named_workers(spec)) and count > len(named):
            raise ValueError(f"{name} is {count}, but workers has only {len(named)} distinct ones")
    if spec["uses"] is not None and spec["exclusive"]:
        raise ValueError("a gang cannot both be exclusive and share its workers through uses")
    if spec["isolation"] == "thread" and spec["env"]:
        raise ValueError('env needs isolation="process": threads share their worker\'s variables')
    if spec["isolation"] == "thread" and spec["working_dir"]:
        raise ValueError('working_dir needs isolation="process": threads share their modules')
    if spec["isolation"] == "thread" and spec["ranks_per_worker"] > 1:
        raise ValueError('ranks_per_worker needs isolation="process"')


def _login_name() -> str:
    with suppress(ImportError, KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return "unknown"


# Typed access to a checked spec. The declared types are wider, since users may give several forms.


def seconds(duration: Duration | None) -> float | None:
    return cast("float | None", duration)


def time_limit_of(spec: GangSpec) -> float | None:
    """The limit in seconds: infinity for none, and None to leave it to the scheduler's settings."""
    return seconds(spec.get("time_limit"))  # A job's record may be older than this option.


def named_workers(spec: GangSpec) -> tuple[str | int, ...]:
    return cast("tuple[str | int, ...]", spec["workers"] or ())


def code_digest(spec: GangSpec) -> str | None:
    return cast("str | None", spec["working_dir"])


def code_folder(spec: GangSpec) -> Path:
    """On the caller: the folder that ``working_dir`` was taken from, or else the present one."""
    archive = spec["working_dir"]
    return archive.folder if isinstance(archive, _archive.Archive) else Path.cwd()


def variables(spec: GangSpec) -> Mapping[str, str]:
    return cast("Mapping[str, str]", spec["env"] or {})


def shows_options(kind: type[GangOptions], *, keep_rest: bool = False) -> Callable[[F], F]:
    """List the options of ``**options: Unpack[kind]`` for ``help`` and for completion.

    The options replace that parameter, unless ``keep_rest``, and its entry in the docstring.
    """
    names = [name for name in OPTIONS if name in kind.__annotations__]

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        added = [
            rest.replace(
                name=n, kind=rest.KEYWORD_ONLY, default=OPTIONS[n].default, annotation=TYPES[n]
            )
            for n in names
        ]
        vars(function)["__signature__"] = signature.replace(
            parameters=own + added + [rest] * keep_rest
        )
        entries = "".join(f"{name}\n    {OPTIONS[name].meaning}\n" for name in names)
        text = inspect.cleandoc(function.__doc__ or "") + "\n"
        function.__doc__ = re.sub(r"\*\*options\n(    .*\n)*", lambda _: entries, text)
        return function

    return decorate
