"""Keeps the global random generators of Python and NumPy from being cloned by a pickle.

``from random import random`` binds a method of a hidden generator. A plain pickle of a function
that uses it holds that generator's state, so everybody who loads it draws the same numbers. Our
pickles refer to the global generator of whichever process loads them. Where Dask makes the pickle,
`pickling.GeneratorsOf` passes the cloned generator to `adopt`.
"""

from __future__ import annotations

import importlib
import random
import sys
from typing import Any

#: The attribute that marks a `random.Random` which `adopt` has been given.
_ADOPTED = "_dask_gang_is_global"


def module_of(value: Any) -> str | None:
    """The module whose global generator ``value`` is, or None for any other object."""
    if (kind := type(value)) is random.Random:
        return "random" if value is of("random") or hasattr(value, _ADOPTED) else None
    if kind.__name__ == "RandomState" and (numpy := sys.modules.get("numpy.random")):
        is_global = kind is numpy.RandomState and _bits(value) is _bits(of("numpy.random"))
        return "numpy.random" if is_global else None
    return None


def of(module: str) -> Any:
    """The global generator of ``module`` in this process."""
    return importlib.import_module(module).shuffle.__self__


def adopt(clone: Any) -> None:
    """Make the clone of another process's global generator count as this process's own."""
    if isinstance(clone, random.Random):
        clone.seed()
        vars(clone)[_ADOPTED] = True
    else:
        clone.__init__(_bits(of("numpy.random")))


def _bits(state: Any) -> object:
    return state._bit_generator
