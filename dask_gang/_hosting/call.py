"""The one way to pack a call, to resolve the Dask futures in it, and to read its reply."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
from dask.typing import Key
from distributed import Client, Future

from dask_gang._channel.client import channel_of
from dask_gang._dask.client import settled
from dask_gang._hosting.isolation import NEEDS_PROCESS
from dask_gang._hosting.messages import Admit, Reply
from dask_gang._runtime import clients, nests, payload

Futures = dict[Key, "Future[Any]"]

_values: ContextVar[Mapping[Key, Any]] = ContextVar("dask_gang.values")


class Call(NamedTuple):
    #: `load` turns it into the target, the arguments and the keyword arguments.
    data: bytes
    #: The Dask futures whose values the call gets.
    inputs: Futures
    #: All the Dask futures inside it, such as those of collections, which must outlive the call.
    kept: Futures


def pack(
    target: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    what: str,
    *,
    anywhere: bool = False,
) -> Call:
    """Pack a call of ``target``, which is a function or the name of a method.

    Dask futures among the arguments, also in lists, tuples and dicts, arrive as their values, and
    collections arrive as collections. With ``anywhere``, every future arrives as its value,
    whatever object it is in.
    """
    call = (target, tuple(args), dict(kwargs or {}))
    data, futures = dump(call, what)
    if anywhere or not futures:
        return Call(data, futures, futures)
    inputs = {future.key: future for future in nests.find(call, (Future,))}
    return Call(
        payload.dump(nests.replace(call, (Future,), lambda x: Gap(x.key)), what), inputs, futures
    )


def dump(value: Any, what: str) -> tuple[bytes, Futures]:
    """Pickle ``value`` with a gap for each Dask future in it, and return those futures too."""
    futures: Futures = {}
    return payload.dump(value, what, partial(_FutureFinder, futures)), futures


def load(data: bytes, values: Mapping[Key, Any]) -> Any:
    """Unpickle, and fill the gap of each future with what ``values`` has for its key."""
    token = _values.set(values)
    try:
        return pickle.loads(data)
    finally:
        _values.reset(token)


def read_reply(reply: Reply, who: str = "the call") -> tuple[Any, Exception | None]:
    """The call's result and None, or None and its exception."""
    data, failure = reply
    if failure:
        error = payload.raisable(cause := payload.load_error(data), who)
        if error is not cause and NEEDS_PROCESS in getattr(cause, "__notes__", ()):
            error.args = (f"{error}. {NEEDS_PROCESS}",)
        return None, error
    try:
        return pickle.loads(data), None
    except Exception as unreadable:
        return None, payload.caused_by(unreadable, f"the result of {who} cannot be unpickled here:")


async def wait_for_inputs(client: Client, futures: Iterable[Future[Any]], gang: str | None) -> None:
    """Wait until the futures that ``gang`` needs have finished, or raise the error of one.

    A future that came in a pickle has no client to watch it, and is taken to have finished.
    """
    pending = [f for f in futures if f.client is not None and f.status != "finished"]
    if pending and gang is not None:
        (await channel_of(client)).send(Admit(gang, [future.key for future in pending]))
    for future in pending:
        await clients.call_async(future.client, partial(settled, future))


def _value_of(key: Key) -> Any:
    return _values.get()[key]


class Gap:
    """It unpickles as the value that `load` is given for its key."""

    def __init__(self, key: Key) -> None:
        self._key = key

    def __reduce__(self) -> tuple[object, ...]:
        return _value_of, (self._key,)


class _FutureFinder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, futures: Futures, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol=protocol)
        self._futures = futures

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, Future):
            self._futures[obj.key] = obj
            return Gap(obj.key).__reduce__()
        return super().reducer_override(obj)
