"""Imports of optional packages."""

from __future__ import annotations

from importlib import import_module
from typing import Any

_INSTALL = {"matplotlib": "'dask-gang[plot]'", "optuna": "'dask-gang[optuna]'", "pandas": "pandas"}


def require(module: str, feature: str) -> Any:
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{feature} needs {package}: pip install {_INSTALL[package]}") from error
