"""The variables that torchrun would give a rank, and those that its frameworks need beside them."""

from __future__ import annotations

import functools
import glob
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from distributed.comm import get_address_host

from dask_gang._gangs import messages
from dask_gang._gangs.seating import Seat, seat_of
from dask_gang._hosting.processes import environment
from dask_gang._hosting.processes.shares import DEVICES, listed
from dask_gang._hosting.processes.startup import sitecustomize
from dask_gang._trainers.network import interface_of

#: The device files of NVIDIA, AMD, WSL, TPUs and Gaudi, Neuron, Ascend, and Intel's GPUs.
_DRIVERS = ("nvidia[0-9]*", "kfd", "dxg", "accel*", "neuron*", "davinci*", "dri/renderD*")


def seat(rank: messages.OpenRank, venue: messages.Venue, in_process: bool) -> Seat:
    found = seat_of(rank.index, rank.members, venue.devices)
    if in_process or not found.visible:
        return found
    # The worker may have started CUDA, which fixes its list of devices. So a rank on a thread gets
    # an index into that list.
    own = found.visible[found.local_index]
    return Seat(listed(os.environ).index(own) if DEVICES in os.environ else int(own))


def variables(
    rank: messages.OpenRank, venue: messages.Venue, ip: str, in_process: bool
) -> dict[str, str]:
    """The environment variables to set for a rank. ``ip`` is its worker's own address."""
    hosts = [get_address_host(address).strip("[]") for address in rank.members]
    groups, own = list(dict.fromkeys(hosts)), hosts[rank.index]
    local_index, visible = seat(rank, venue, in_process)
    fixed = {
        "RANK": rank.index,
        "LOCAL_RANK": local_index,
        "WORLD_SIZE": len(hosts),
        "LOCAL_WORLD_SIZE": hosts.count(own),
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": venue.port,
        "GROUP_RANK": groups.index(own),
        "GROUP_WORLD_SIZE": len(groups),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank.index,
        "ROLE_WORLD_SIZE": len(hosts),
        "TORCHELASTIC_RUN_ID": venue.run_id,
        "TORCHELASTIC_RESTART_COUNT": rank.attempt,
        "TORCHELASTIC_MAX_RESTARTS": rank.retries,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        sitecustomize.HOST: ip,
        **({DEVICES: ",".join(visible)} if visible else {}),
    }
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if interface := interface_of(ip):
        defaults["GLOO_SOCKET_IFNAME"] = defaults["NCCL_SOCKET_IFNAME"] = interface
    if in_process and hosts.count(own) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if len(hosts) > 1 and not _has_driver():
        defaults[sitecustomize.USE_CPU] = "true"
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return {**unset, **{name: str(value) for name, value in fixed.items()}}


@functools.cache
def _has_driver() -> bool:
    return any(glob.glob(f"/dev/{pattern}") for pattern in _DRIVERS)


@contextmanager
def setting(values: Mapping[str, str], stay: bool) -> Iterator[None]:
    """Set the variables for a block. With ``stay``, only the list of devices is restored after.

    The list is restored for XGBoost and LightGBM, which take its first device, and may run in this
    process next.
    """
    names = values.keys() & {DEVICES} if stay else {*values, sitecustomize.USE_CPU}
    before = {name: os.environ.get(name) for name in names}
    # A child process that starts meanwhile must get the worker's values, and not this rank's.
    environment.displaced.update(before)
    try:
        os.environ.update(values)
        # The template process imported torch before this variable was set, so torch has not read
        # it.
        if "OMP_NUM_THREADS" in values and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(int(values["OMP_NUM_THREADS"]))
        sitecustomize.prepare_frameworks()
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        environment.displaced.clear()
