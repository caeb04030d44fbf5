"""The two ways in which a child ends: as a script does, or at once.

In the first, the child's program just returns. Python waits for its threads, runs its exit
functions, and takes its modules apart, the latest first. `_Farewell` cuts that short at the
template's modules, which hold nothing of the user's and take most of the time.
"""

from __future__ import annotations

import atexit
import builtins
import ctypes
import gc
import io
import multiprocessing.util
import os
import signal
import stat
import sys
import weakref
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

_libc = ctypes.CDLL(None)
#: Python takes this module apart after all that the child has imported, and before the template's.
_boundary = ModuleType("_dask_gang_boundary")
#: What ``sys`` and ``builtins`` had at the start. Python takes those two apart last.
_names_at_start: list[tuple[dict[str, Any], set[str]]] = []


def prepare() -> None:
    """Call it before the child imports or makes anything."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # What the template has made is not this child's to remove.
    sys.modules[_boundary.__name__] = _boundary
    _names_at_start.extend((vars(module), set(vars(module))) for module in (sys, builtins))


def as_a_script() -> None:
    """Call it before the program returns."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would skip the wait, and exit with 0.
    vars(_boundary)["farewell"] = _Farewell()


def at_once(code: int) -> NoReturn:
    """Run the exit functions and flush the files, but wait for no thread and no process."""
    try:
        signal.signal(signal.SIGINT, lambda *_: None)
        atexit.unregister(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        flush_files()
    finally:
        os._exit(code)


def exit_code(request: SystemExit) -> int:
    """What ``sys.exit`` does with its argument in a script."""
    if isinstance(request.code, int):
        return request.code & 255
    if request.code is not None:
        print(request.code, file=sys.stderr)
    return int(request.code is not None)


class _Farewell:
    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            for namespace, names in _names_at_start:
                for name in namespace.keys() - names:
                    del namespace[name]
            gc.callbacks.clear()  # Their modules have been taken apart. JAX has one.
            gc.collect()
            flush_files()
            os._exit(0)


def flush_files() -> None:
    """Files that are still open lose nothing that was written to them, by Python or by C."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for one in gc.get_objects():
        if issubclass(type(one), kinds):
            with suppress(Exception):  # It is closed, or cannot be written.
                if stat.S_ISREG(os.fstat(one.fileno()).st_mode):  # A pipe might block.
                    one.flush()
    _libc.fflush(None)
