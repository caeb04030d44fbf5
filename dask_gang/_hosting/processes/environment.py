"""The environment variables of a child, and which of them decide its template."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from dask_gang._hosting.processes import shares

#: Libraries set these in a worker as they load, and pytest sets the last anew for each test. A
#: change of them on the worker is no reason for another template.
_INCIDENTAL = (
    "KMP_DUPLICATE_LIB_OK",
    "KMP_INIT_AT_FORK",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTEST_CURRENT_TEST",
)
#: The variables that a rank on a thread has set for a while, with the worker's own value of each.
displaced: dict[str, str | None] = {}


class Environment(NamedTuple):
    variables: Mapping[str, str]
    #: The folders of a ``PYTHONPATH`` that the user has given, which come before the worker's.
    path: list[str]
    #: Children share a template only if their keys are equal, since a library may read any variable
    #: as it loads. The list of CUDA's devices is left out: CUDA reads it at its first use, which is
    #: in the child.
    key: object


def for_child(limits: Mapping[str, str], given: Mapping[str, str]) -> Environment:
    """Merge the worker's variables, the ``limits`` of the gang's share and the user's ``env``."""
    merged = {**os.environ, **displaced, **limits}
    variables = {name: value for name, value in merged.items() if value is not None}
    if threads := given.get("OMP_NUM_THREADS"):
        # A nanny sets MKL_NUM_THREADS=1 and similar variables, which libraries prefer to
        # OMP_NUM_THREADS, so the user's number replaces them. A share's limits stay, except MKL's,
        # since PyTorch takes that as its own number of threads.
        inherited = (variables.keys() & shares.THREAD_POOLS) - (limits.keys() - {"MKL_NUM_THREADS"})
        variables.update(dict.fromkeys(inherited, threads.partition(",")[0]))
    variables.update(given)
    path = [os.path.abspath(entry) for entry in python_path(given)]
    ignored = {shares.DEVICES, *(name for name in _INCIDENTAL if name not in given)}
    deciding = frozenset(item for item in variables.items() if item[0] not in ignored)
    return Environment(variables, path, (deciding, *path))


def python_path(variables: Mapping[str, str]) -> list[str]:
    text = variables.get("PYTHONPATH")
    return text.split(os.pathsep) if text else []
