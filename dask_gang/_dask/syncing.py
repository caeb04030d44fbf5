"""The one wrapper of ``Client.sync``, through which all of Dask's blocking calls go."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, NamedTuple

from dask_gang._dask.patches import Name, SharedPatches, Wrapper, patched


class Stage(enum.IntEnum):
    """The features that intercept ``Client.sync``, in the order in which they see a call."""

    STEP_ASIDE = enum.auto()
    HANDLES = enum.auto()
    PARK = enum.auto()
    WAKE = enum.auto()


class Declined(enum.Enum):
    DECLINED = enum.auto()


#: An interceptor returns this to leave the call to the later stages, and in the end to Dask.
DECLINED: Final = Declined.DECLINED


class SyncCall(NamedTuple):
    #: A client, or another of Dask's objects that has ``sync``.
    waiter: Any
    #: The coroutine function that is to run on the waiter's loop, with its name and arguments.
    func: Callable[..., Any]
    name: str | None
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    asynchronous: bool | None
    timeout: Any


Interceptor = Callable[[SyncCall], Any]

_interceptors: list[Interceptor | None] = [None] * (max(Stage) + 1)


def _sync(original: Wrapper, waiter: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = kwargs.copy()
    manner = own.pop("asynchronous", None), own.pop("callback_timeout", None)
    call = SyncCall(waiter, func, getattr(func, "__name__", None), args, own, *manner)
    for intercept in filter(None, _interceptors):
        if (result := intercept(call)) is not DECLINED:
            return result
    return original(waiter, func, *args, **kwargs)


_WRAPPED = SharedPatches(
    lambda: patched(None, {Name.SYNC_METHOD: _sync} if Name.SYNC_METHOD.exists() else {})
)


@contextmanager
def intercepting(stage: Stage, intercept: Interceptor) -> Iterator[None]:
    """Within the block, ``intercept`` sees each call on the caller's thread, and may answer it."""
    with _WRAPPED:
        _interceptors[stage] = intercept
        try:
            yield
        finally:
            _interceptors[stage] = None
