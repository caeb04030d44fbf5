"""Moves a child into its job and its copy of a ``working_dir``."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys

from dask_gang._channel.messages import JOB_VARIABLE
from dask_gang._hosting.processes import messages
from dask_gang._hosting.processes.environment import python_path

#: The packages that are at work in a child already, so that no ``working_dir`` can replace them.
_IN_USE = sys.stdlib_module_names | {"__main__", "dask_gang", "dask", "distributed", "tornado"}


def enter(message: messages.Enter) -> list[str]:
    """Set the job's variable and enter the folder, before any of the user's code runs.

    Returns the entries that were put on ``sys.path``.
    """
    if message.job is not None:
        os.environ[JOB_VARIABLE] = message.job
    if (folder := message.folder) is None:
        return []
    os.chdir(folder)
    os.environ["PWD"] = folder
    relative = [entry for entry in python_path(os.environ) if not os.path.isabs(entry)]
    sys.path[:0] = path = [folder, *map(os.path.abspath, relative)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    importlib.invalidate_caches()
    # The template may have imported the worker's own version of a package.
    own = {module.name for module in pkgutil.iter_modules(path)} - _IN_USE
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]
    return path
