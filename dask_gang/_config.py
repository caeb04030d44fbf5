"""Loads the defaults of the ``gang.*`` settings into ``dask.config``."""

from __future__ import annotations

from pathlib import Path

import dask.config
import yaml

for _file in sorted(Path(__file__).parent.rglob("gang.yaml")):
    dask.config.update_defaults(yaml.safe_load(_file.read_text(encoding="utf-8")))
