"""The function that the ranks of ``gang.launch`` run."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from dask_gang._gangs.worker.rank import Rank
from dask_gang._hosting.processes import program


def launch(rank: Rank, command: Sequence[str], cwd: str, strict: bool, own_python: bool) -> None:
    """Replace this process with ``command``, in the directory ``cwd``.

    Unless ``strict``, a worker that has no such directory stays in its own. With ``own_python``,
    "python" stands for this interpreter.

    Stored jobs have pickled calls of this function, so its name and parameters must not change.
    """
    if strict or os.path.isdir(cwd):
        os.chdir(cwd)
        os.environ["PWD"] = os.getcwd()
    if own_python and command[0] in ("python", "python3"):
        command = [sys.executable, *command[1:]]
    program.become(command, {})
