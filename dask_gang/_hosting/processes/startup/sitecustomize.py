"""Lets the worker ask an unmodified script for its stacks, and makes its frameworks safe as ranks.

A launched program may use any Python, so this module must not depend on dask_gang.
"""

from __future__ import annotations

import faulthandler
import functools
import importlib.util
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any

#: A rank has its worker's address in this variable. Without it, the frameworks behave as usual.
HOST = "_DASK_GANG_HOST"
USE_CPU = "ACCELERATE_USE_CPU"


def answer_with_stacks(descriptor: int) -> None:
    """From now on, write the stacks of all threads to this file when the worker signals.

    SIGWINCH makes a thread of ours write them while it has the GIL, so that they cannot change
    meanwhile. If native code keeps the GIL, SIGURG has them written without it. Both are ignored by
    default. No other thread gets them, because XGBoost fails if one of its calls is interrupted.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH, signal.SIGURG])
    faulthandler.register(signal.SIGURG, descriptor)
    threading.Thread(target=_dask_gang_stacks, args=[descriptor], daemon=True).start()


def _dask_gang_stacks(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGURG})
    while signal.sigwait([signal.SIGWINCH]):
        faulthandler.dump_traceback(descriptor)


class _DriverFinder:
    """An import hook that prepares ``get_client`` when a driver's script imports distributed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "distributed":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            with suppress(ImportError):
                importlib.import_module("dask_gang._runtime.connecting").connect_on_demand()


def _is_one_of_several() -> bool:
    return HOST in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _confine_store(rendezvous: Any) -> None:
    """Have torch's store listen only on the worker's address, and not on every interface."""
    plain = rendezvous.TCPStore

    def store(*args: Any, **options: Any) -> Any:
        host, port = os.environ.get(HOST), options.get("port")
        if host and options.get("is_master") and str(port) == os.environ.get("MASTER_PORT"):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with suppress(OSError):  # An earlier store of this process listens, and is used again.
                listener = socket.create_server((host, port), family=family, backlog=4096)
                options["master_listen_fd"] = listener.detach()
        return plain(*args, **options)

    rendezvous.TCPStore = store


def _join_on_cpus(state: Any) -> None:
    """Have Accelerate join ranks on CPUs. Without a GPU, it would train each rank alone."""
    devices = getattr(state.torch, "accelerator", state.torch.cuda)  # New in torch 2.6.
    if _is_one_of_several() and not devices.is_available() and not state.is_torch_xla_available():
        os.environ.setdefault(USE_CPU, "true")


def _refuse_lone_fabric(module: Any) -> None:
    for method in ("setup", "setup_module"):
        _refuse_alone("Fabric", method, module)


def _refuse_alone(kind: str, method: str, module: Any) -> None:
    """Make ``method`` of Lightning's class ``kind`` raise if it would train each rank alone.

    By default Lightning takes one device for the whole world, whatever the variables say.
    """
    plain = vars(vars(module)[kind])[method]

    @functools.wraps(plain)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_one_of_several() and self.world_size == 1:
            raise RuntimeError(
                f"this Lightning {kind} would train a separate model on each rank. Use "
                "dask_gang.lightning.Trainer, or pass strategy, devices and num_nodes. If separate "
                "models are what you want, delete WORLD_SIZE from os.environ first."
            )
        return plain(self, *args, **kwargs)

    setattr(vars(module)[kind], method, checked)


_PENDING: dict[str, Callable[[Any], None]] = {
    "torch.distributed.rendezvous": _confine_store,
    "accelerate.state": _join_on_cpus,
    "lightning.pytorch.trainer.trainer": functools.partial(_refuse_alone, "Trainer", "fit"),
    "pytorch_lightning.trainer.trainer": functools.partial(_refuse_alone, "Trainer", "fit"),
    "lightning.fabric.fabric": _refuse_lone_fabric,
    "lightning_fabric.fabric": _refuse_lone_fabric,
}


class _FrameworkFinder:
    """An import hook that prepares each module of `_PENDING` as soon as it is imported."""

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _PENDING else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: Any) -> None:
                execute(module)
                _prepare(name)

            spec.loader.exec_module = execute_and_prepare
        return spec


_FINDER = _FrameworkFinder()


def _prepare(name: str) -> None:
    if name in _PENDING and name in sys.modules:
        prepare = _PENDING[name]
        if prepare is not _join_on_cpus:  # The others wrap a function, which must happen once.
            del _PENDING[name]
        prepare(sys.modules[name])


def prepare_frameworks() -> None:
    """Patch the frameworks, now or when imported. Call this once a rank's variables are set."""
    for name in list(_PENDING):
        _prepare(name)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    faulthandler.enable(all_threads=False)
    if os.environ.pop("_DASK_GANG_DRIVER", None):
        sys.meta_path.insert(0, _DriverFinder())
    if HOST in os.environ:
        prepare_frameworks()
    with suppress(OSError, ValueError):
        descriptor, inode = map(int, os.environ.pop("_DASK_GANG_STACKS", "").split())
        if os.fstat(descriptor).st_ino == inode:  # A wrapper may have closed the descriptor.
            answer_with_stacks(descriptor)
    hidden = PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _start()
