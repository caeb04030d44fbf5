"""The arguments of ``reserve`` that say how a gang shares the cluster, checked."""

from __future__ import annotations

import dataclasses
import getpass
import math
from collections.abc import Mapping
from contextlib import suppress

from dask_gang import _arguments
from dask_gang._arguments import shown
from dask_gang._gangs.client.request import Request
from dask_gang._leases.allocator.shares import THREADS

_MEANT_THREADS = ("thread", "threads", "nthreads", "n_threads", "num_threads")


def with_terms(
    request: Request, uses: object, preemptible: object, idle_timeout: object, account: object
) -> Request:
    share = None if uses is None else _check_uses(uses)
    if share is not None and request.exclusive:
        raise ValueError("a gang cannot both be exclusive and share its workers through uses")
    if preemptible not in (True, False):
        raise TypeError(f"preemptible must be True or False, not {shown(preemptible)}")
    seconds = _arguments.duration(idle_timeout, "idle_timeout")
    return dataclasses.replace(
        request,
        uses=share,
        preemptible=bool(preemptible),
        idle_timeout=math.inf if seconds is None and idle_timeout is not None else seconds,
        account=_login_name() if account is None else _check_account(account),
    )


def _check_uses(uses: object) -> dict[str, float]:
    if not isinstance(uses, Mapping) or not all(isinstance(name, str) for name in uses):
        raise TypeError(
            f"uses must map names to amounts, such as {{'threads': 2, 'GPU': 1}}, not {shown(uses)}"
        )
    share = {}
    for name, value in uses.items():
        argument = f"uses[{shown(name)}]"
        if name != THREADS and name.lower() in _MEANT_THREADS:
            raise ValueError(f"uses has {name!r}, where a worker's threads are called 'threads'")
        amount = _arguments.finite_number(value, argument)
        if name == THREADS and (amount < 1 or not amount.is_integer()):
            raise ValueError(f"{argument} must be a whole number above zero, not {shown(value)}")
        if amount < 0:
            raise ValueError(f"{argument} must be zero or more, not {shown(value)}")
        if amount >= 2**63:
            raise ValueError(f"{argument} is too large: {shown(value)}")
        if amount:
            share[name] = amount
    if not share:
        raise ValueError("uses asks for nothing. To take whole workers, leave it out.")
    return share


def _check_account(account: object) -> str:
    if not isinstance(account, str):
        raise TypeError(f"account must be a string, not {shown(account)}")
    if not 0 < len(account.strip()) <= _arguments.MAX_NAME_SIZE:
        raise ValueError(f"account must have 1 to {_arguments.MAX_NAME_SIZE:,} characters")
    return account.strip()


def _login_name() -> str:
    with suppress(ImportError, KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return "unknown"
