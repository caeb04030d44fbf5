"""The program that a worker starts: a template, which forks a monitor for each child.

A template runs none of the user's code, so each child is clean. It imports modules of `VETTED` when
its worker says so, and nothing else. It also cleans up after a monitor that was killed.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dask_gang._hosting.processes import monitor
from dask_gang._hosting.processes.monitor import Descriptors

#: Importing these starts neither CUDA nor OpenMP's threads, which would not survive a fork. That is
#: not so for every module of their packages: ``torch.utils.cpp_extension`` starts CUDA.
VETTED = (
    *("numpy", "numpy.random", "pandas", "pyarrow", "pyarrow.parquet"),
    *("scipy.linalg", "scipy.optimize", "scipy.sparse", "scipy.stats"),
    *("sklearn", "sklearn.datasets", "sklearn.ensemble", "sklearn.linear_model", "sklearn.metrics"),
    *("sklearn.model_selection", "sklearn.pipeline", "sklearn.preprocessing"),
    *("dask.array", "dask.dataframe", "xgboost", "xgboost.dask", "lightgbm"),
    *("torch", "torch._dynamo"),
)
CHILD = f"{__package__}.child"
#: With this, ``torch.cuda.is_available()`` asks the driver without starting CUDA.
_SPARE_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"


def command(path: Sequence[str], function: str, *args: object) -> list[str]:
    """The command that calls a function of this module in a new interpreter with ``path``."""
    program = (
        "import json, sys; sys.path[:], function, args = json.loads(sys.argv.pop()); "
        f"import {__name__} as template; getattr(template, function)(*args)"
    )
    return [sys.executable, "-u", "-c", program, json.dumps([list(path), function, args])]


def serve(worker: int, requests: int, modules: Sequence[str]) -> None:
    """Import ``modules``, and then serve the socket ``requests``. Only a child returns.

    A request is one byte. With descriptors it asks for a child, and without it indexes `VETTED`.
    """
    gc.disable()  # Imports make little garbage, and looking for it slows them.
    for name in modules:
        importlib.import_module(name)
    descriptors = _fork_on_request(worker, socket.socket(fileno=requests))
    gc.enable()
    # The child returns from here as a script does, so that Python itself ends it.
    is_spoilt = _has_started_cuda()
    monitor.fork_child(worker, descriptors)
    if is_spoilt:
        for descriptor in (descriptors.messages, descriptors.parcels, descriptors.stacks):
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, command(sys.path, "run_child", descriptors))
    run_child(descriptors)


def run_child(descriptors: Sequence[int]) -> None:
    # Without fork, the import comes after the monitor has forked, which is safe on every system.
    importlib.import_module(CHILD).main(Descriptors(*descriptors))


def _fork_on_request(worker: int, listener: socket.socket) -> Descriptors:
    """Serve requests. This returns only in a fork, which is to become a child's monitor."""
    reaper = monitor.Reaper()
    #: The control socket of each monitor, by pid. While it is open here, the worker takes the
    #: monitor's child and its descendants to be alive.
    controls: dict[int, int] = {}
    sources = [listener.fileno()]
    while (sources or controls) and monitor.is_alive(worker):
        if reaper.wait(sources):
            request, descriptors, *_ = socket.recv_fds(listener, 1, len(Descriptors._fields))
            if not request:
                sources.clear()
            elif not descriptors:
                _import(VETTED[request[0]])
            else:
                gc.freeze()  # A child's garbage collector would write to, and so copy, every page.
                if (pid := os.fork()) == 0:
                    reaper.leave()
                    for descriptor in (listener.detach(), *controls.values()):
                        os.close(descriptor)
                    return Descriptors(*descriptors)
                controls[pid] = descriptors[0]
                for descriptor in descriptors[1:]:
                    os.close(descriptor)
        for pid, returncode in monitor.reap().items():
            if (control := controls.pop(pid, None)) is not None:
                if returncode:
                    monitor.remove_shared_memory(monitor.kill_descendants(spared=controls))
                os.close(control)
    os._exit(0)


def _import(name: str) -> None:
    is_own = _SPARE_CUDA not in os.environ
    os.environ.setdefault(_SPARE_CUDA, "1")
    with suppress(Exception):  # A child that needs it meets the same error, and reports it.
        importlib.import_module(name)
    if is_own:
        del os.environ[_SPARE_CUDA]


def _has_started_cuda() -> bool:
    """Whether CUDA has started in this process, so that no fork could use it.

    A later release of a vetted module, or a ``sitecustomize``, might start it.
    """
    if (cuda := sys.modules.get("torch.cuda")) is not None and cuda.is_initialized():
        return True
    return "/dev/nvidia-uvm" in map(os.path.realpath, Path("/proc/self/fd").glob("*"))
