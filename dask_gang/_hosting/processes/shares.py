"""The environment variables that hold a child to its gang's share of the worker."""

from __future__ import annotations

import os
from collections.abc import Mapping

from dask_gang._leases.share import Share

#: PyTorch, XGBoost and LightGBM follow OpenMP.
THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
DEVICES = "CUDA_VISIBLE_DEVICES"


def environment(share: Share | None, declared: Mapping[str, float]) -> dict[str, str]:
    """The variables for a share. Call this on the worker, whose resources are ``declared``."""
    if share is None:
        return {}
    env = dict.fromkeys(THREAD_POOLS, str(share.threads))
    gpu = next((name for name in declared if name.upper() == "GPU"), None)
    if gpu is not None and (count := int(declared[gpu])) == declared[gpu]:
        env[DEVICES] = ",".join(_devices(share, gpu, count))
    return env


def listed(variables: Mapping[str, str]) -> list[str]:
    """The devices that these variables make visible. Empty if they do not say."""
    return [device.strip() for device in variables.get(DEVICES, "").split(",") if device.strip()]


def _devices(share: Share, gpu: str, count: int) -> list[str]:
    """The devices of a share's GPU units.

    Units count within the devices that the worker can see. A worker may declare several units for
    each device.
    """
    units = share.units.get(gpu, ())
    if DEVICES not in os.environ:
        return list(map(str, units))
    own = [device.strip() for device in os.environ[DEVICES].split(",")]
    return list(dict.fromkeys(own[unit * min(len(own), count) // count] for unit in units))
