"""Settings that libraries keep for each thread, and that a job must keep for itself.

Whenever a job leaves its carrier, the settings that it has changed go back to their defaults.
So every job starts with the defaults, and one that resumes only has to put its own changes back.
"""

from __future__ import annotations

import concurrent.futures
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dask_gang import _arguments

logger = logging.getLogger("dask_gang")

T = TypeVar("T")
_Access = tuple[Callable[[], Any], Callable[[Any], object]]


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    default: Any


#: This dict is replaced and never changed, because every carrier reads it without the lock.
_settings: dict[str, _Setting] = {}
_lock = threading.RLock()


def register_thread_local(name: str, get: Callable[[], T], set: Callable[[T], object]) -> None:
    """Give each `task` and child its own value of a setting that is kept for each thread.

    Tasks share threads while they wait. With this, each starts with the value that a new thread
    has, and finds its own value again after a wait. It applies to the calling process, so call it
    in a module that the workers import, through ``client.run``, or at the start of the task.

    Parameters
    ----------
    name
        Registering a name again replaces the earlier functions.
    get
        Returns the calling thread's value, as a snapshot that can be compared with ``==``.
    set
        Makes such a value the calling thread's.

    Examples
    --------
    >>> import numpy as np
    >>> register_thread_local("numpy errors", np.geterr, lambda state: np.seterr(**state))
    """
    global _settings
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {_arguments.shown(name)}")
    _arguments.function(get, "get")
    _arguments.function(set, "set")
    with concurrent.futures.ThreadPoolExecutor(1) as new_thread:
        default = new_thread.submit(get).result()
    with _lock:
        _settings = {**_settings, name: _Setting(get, set, default)}


def set_aside() -> list[tuple[_Setting, Any]]:
    """Give this thread the defaults, and return what `restore` needs to undo that."""
    if not sys.modules.keys().isdisjoint(_unseen):
        _register_libraries()
    changed = []
    for setting in _settings.values():
        value = setting.get()
        if value is not setting.default and value != setting.default:
            changed.append((setting, value))
            setting.set(setting.default)
    return changed


def restore(changed: list[tuple[_Setting, Any]]) -> None:
    for setting, value in changed:
        setting.set(value)


def _register_libraries() -> None:
    global _unseen
    with _lock:
        for name, access in _unseen.items():
            module = sys.modules.get(name)
            # Another thread may be halfway through importing it.
            if module is None or getattr(module.__spec__, "_initializing", False):
                continue
            try:
                register_thread_local(name, *access(module))
            except Exception as error:
                logger.warning("Tasks on one thread share the settings of %s: %r", name, error)
            _unseen = {other: access for other, access in _unseen.items() if other != name}


def _torch(torch: Any) -> _Access:
    devices = [x for x in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(x)]
    held = threading.local()

    def autocast_depth() -> int:
        torch.autocast_increment_nesting()
        return int(torch.autocast_decrement_nesting())

    def autocast() -> tuple[bool, list[tuple[str, bool, object]]]:
        modes = [(x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in devices]
        return torch.is_autocast_cache_enabled(), modes

    with concurrent.futures.ThreadPoolExecutor(1) as new_thread:
        no_autocast = new_thread.submit(autocast).result()

    def get() -> tuple[object, ...]:
        depth = autocast_depth()
        modes = autocast() if depth else no_autocast
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), depth, modes

    def set(value: Any) -> None:
        inference, grad, depth, (cache, modes) = value
        if inference != torch.is_inference_mode_enabled():
            # Inference mode has no setter, only a guard that puts back what it found when it is
            # freed.
            held.guard = None
            held.guard = torch.inference_mode(inference)
            held.guard.__enter__()
        torch.set_grad_enabled(grad)
        if surplus := autocast_depth() - depth:
            step = (
                torch.autocast_decrement_nesting
                if surplus > 0
                else torch.autocast_increment_nesting
            )
            for _ in range(abs(surplus)):
                step()
            torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(cache)
        for device, enabled, dtype in modes:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    return get, set


def _sklearn(sklearn: Any) -> _Access:
    return sklearn.get_config, lambda config: sklearn.set_config(**config)


def _joblib(joblib: Any) -> _Access:
    local, default = joblib.parallel._backend, joblib.parallel.default_parallel_config
    return lambda: getattr(local, "config", default), lambda x: vars(local).update(config=x)


#: The supported libraries that are not registered yet. Each is registered once other code has
#: imported it.
_unseen: dict[str, Callable[[Any], _Access]] = {
    "torch": _torch,
    "sklearn": _sklearn,
    "joblib": _joblib,
}
