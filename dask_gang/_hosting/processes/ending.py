"""The two ways in which a child ends: as a script does, or at once.

In the first, `child.main` just returns. Python waits for the threads, runs the exit functions, and
clears the modules, the latest first. `_Farewell` exits the process when Python gets to the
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
#: Python clears this module after all that the child has imported, and before the template's.
_boundary = ModuleType("_dask_gang_boundary")
#: The namespaces of ``sys`` and ``builtins``, with the names that they had at the start. Python
#: clears those two last, so `_Farewell` deletes what was added to them.
_names_at_start: list[tuple[dict[str, Any], set[str]]] = []


def prepare() -> None:
    """Mark where the template's modules end. Call this before the child imports anything."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # What the template has made is not this child's to remove.
    sys.modules[_boundary.__name__] = _boundary
    _names_at_start.extend((vars(module), set(vars(module))) for module in (sys, builtins))


def as_a_script() -> None:
    """Arrange for Python's own exit. Call this before `child.main` returns."""
    # With Python's handler, SIGINT would only skip the wait for threads, and exit with 0.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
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
            # The callbacks' modules have been cleared. JAX has such a callback.
            gc.callbacks.clear()
            gc.collect()
            flush_files()
            os._exit(0)


def flush_files() -> None:
    """Flush the regular files that are still open, whether Python or C wrote to them."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for one in gc.get_objects():
        if issubclass(type(one), kinds):
            with suppress(Exception):  # The file is closed, or cannot be written.
                if stat.S_ISREG(os.fstat(one.fileno()).st_mode):  # A pipe might block.
                    one.flush()
    _libc.fflush(None)
