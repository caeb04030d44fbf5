"""Lets the worker ask an unmodified script for its stacks, and then steps out of the way.

Any Python may run this, so it must not depend on dask_gang.
"""

import faulthandler
import importlib.util
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib.machinery import PathFinder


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
    """Finds nothing. If a driver's script imports distributed, it prepares ``get_client``."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "distributed":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            with suppress(ImportError):
                importlib.import_module("dask_gang._runtime.connecting").connect_on_demand()


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    faulthandler.enable(all_threads=False)
    if os.environ.pop("_DASK_GANG_DRIVER", None):
        sys.meta_path.insert(0, _DriverFinder())
    with suppress(OSError, ValueError):
        descriptor, inode = map(int, os.environ.pop("_DASK_GANG_STACKS", "").split())
        if os.fstat(descriptor).st_ino == inode:  # A wrapper may have closed it.
            answer_with_stacks(descriptor)
    hidden = PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _start()
