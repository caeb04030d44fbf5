"""Wrap an attribute of a Dask object, class or module, in a way that can be undone."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_INHERITED = object()


@contextmanager
def wrapped(target: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of ``target.name`` to ``wrapper(original, *args, **kwargs)`` within the block.

    If somebody has wrapped the attribute again in the meantime, theirs stays in place and ours
    passes calls straight through.
    """
    original = getattr(target, name)
    own = vars(target).get(name, _INHERITED)
    active = True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(target, name, replacement)
    try:
        yield
    finally:
        active = False
        if vars(target).get(name) is replacement:
            if own is _INHERITED:
                delattr(target, name)
            else:
                setattr(target, name, own)


class ProcessWrappers:
    """Wrappers on classes or modules: a context manager that all users in a process share.

    The first user to enter runs ``install(stack)``, and the last to leave unwinds the stack.
    """

    def __init__(self, install: Callable[[ExitStack], object]) -> None:
        self._install = install
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._install(self._stack)
            self._users += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()

    def add(self, install: Callable[[ExitStack], object]) -> None:
        """Install more, until the last user leaves. Does nothing while there is no user."""
        with self._lock:
            if self._users:
                install(self._stack)


@contextmanager
def handling(handlers: dict[str, Any], op: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Add to, or replace one of, a server's ``handlers`` or ``stream_handlers`` in the block."""
    previous = handlers.get(op)
    handlers[op] = handler
    try:
        yield
    finally:
        if previous is None:
            handlers.pop(op, None)
        else:
            handlers[op] = previous
