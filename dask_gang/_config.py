"""Loads the defaults of the ``gang.*`` settings into ``dask.config``."""

from __future__ import annotations

from pathlib import Path

import dask.config
import yaml

_text = Path(__file__).with_name("gang.yaml").read_text(encoding="utf-8")
DEFAULTS = yaml.load(_text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
dask.config.update_defaults(DEFAULTS)
