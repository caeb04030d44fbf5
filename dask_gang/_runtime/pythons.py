"""Refuses bytecode of another minor version of Python, which would crash the process that ran it.

Functions and classes of ``__main__``, lambdas and closures are pickled as bytecode. What is pickled
by its name runs on any version. Stored pickles name `load_code`, so it has to stay here.
"""

from __future__ import annotations

import socket
import sys
from types import CodeType
from typing import Any

import cloudpickle

from dask_gang._errors import GangError

#: This process's minor version of Python, such as "3.12".
VERSION = "{}.{}".format(*sys.version_info)


def mismatch(made_by: str, runs_on: str, where: str) -> GangError:
    return GangError(
        f"code from Python {made_by} cannot run on Python {runs_on}, which {where} has. "
        "Use the same minor version of Python for the client, the scheduler and the workers."
    )


def require(made_by: str) -> None:
    if made_by != VERSION:
        raise mismatch(made_by, VERSION, f"{sys.executable} on {socket.gethostname()}")


def reduce_code(code: CodeType) -> tuple[object, ...]:
    """Reduce a code object to a call of `load_code`, for a pickler's ``reducer_override``."""
    _, fields = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return load_code, (VERSION, *fields)


def load_code(made_by: str, *fields: Any) -> CodeType:
    require(made_by)
    return CodeType(*fields)
