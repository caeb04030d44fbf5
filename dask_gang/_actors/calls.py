"""How a call and its reply are packed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Future

from dask_gang import _nests
from dask_gang._channel import payload


class Call(NamedTuple):
    data: bytes
    #: The Dask futures whose values the call gets.
    inputs: Mapping[Key, Future[Any]]
    #: All Dask futures inside it, such as those of collections, which must outlive the call.
    kept: Mapping[Key, Future[Any]]


def pack(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, what: str) -> Call:
    """Pack a call of ``target``: a factory, or the name of a method.

    Dask futures among the arguments, also in lists, tuples and dicts, arrive as their values.
    Collections arrive as collections.
    """
    call = (target, tuple(args), dict(kwargs or {}))
    kept: dict[Key, Future[Any]] = {}
    inputs: dict[Key, Future[Any]] = {}
    data = payload.dump(call, what, kept)
    if kept:
        inputs = {future.key: future for future in _nests.find(call, (Future,))}
        data = payload.dump(call, what)
    return Call(data, inputs, kept)


def unpack(data: bytes, values: Mapping[Key, Any]) -> Any:
    """Return the target, the arguments and the keyword arguments."""
    call = payload.load(data)
    return _nests.replace(call, (Future,), lambda future: values[future.key]) if values else call


def read_reply(ok: bool, data: bytes) -> tuple[Any, Exception | None]:
    """The call's result, or else its exception."""
    if ok:
        try:
            return payload.load(data), None
        except Exception as cause:
            return None, payload.caused_by(cause, "the result cannot be unpickled here:")
    return None, payload.raisable(payload.load_error(data), "the call")
