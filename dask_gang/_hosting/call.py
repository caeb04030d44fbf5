"""The one way to pack a call, to resolve the Dask futures in it, and to read its reply."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Client, Future

from dask_gang._bulk import packing
from dask_gang._bulk.client import Transfers
from dask_gang._bulk.packing import Bulk, Known, Packed, Reference, Writer
from dask_gang._bulk.worker import Received
from dask_gang._channel.client import channel_of
from dask_gang._dask.buffers import copy_of
from dask_gang._dask.client import settled
from dask_gang._hosting.isolation import NEEDS_PROCESS
from dask_gang._hosting.messages import Admit, Reply
from dask_gang._runtime import clients, nests, payload

Futures = dict[Key, "Future[Any]"]

_values: ContextVar[Mapping[Key, Any]] = ContextVar("dask_gang.values")


class Call(NamedTuple):
    #: `load` turns it into the target, the arguments and the keyword arguments.
    data: bytes | Bulk
    #: The Dask futures whose values the call gets.
    inputs: Futures
    #: All the Dask futures inside it, such as those of collections, which must outlive the call.
    kept: Futures

    @property
    def packed(self) -> Packed:
        """For a message. The call has to be kept until that has been answered."""
        return self.data if isinstance(self.data, bytes) else self.data.reference


class Prefix(NamedTuple):
    """Large objects that are pickled once for several calls, and the pickler's memory of them."""

    bulk: Bulk
    memo: object


def pack(
    target: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    what: str,
    *,
    anywhere: bool = False,
    snapshot: bool = True,
    known: Known | None = None,
    many: bool = False,
    prefix: Prefix | None = None,
) -> Call:
    """Pack a call of ``target``, which is a function or the name of a method.

    Dask futures among the arguments, also in lists, tuples and dicts, arrive as their values, and
    collections arrive as collections. With ``anywhere``, every future arrives as its value,
    whatever object it is in. Without ``snapshot``, large arrays are not copied, so the caller must
    not go on until the call has ended, and calls with the same ``known`` share equal pieces.
    ``many`` says that several workers will get the call.
    """

    def write(value: object, pickler: Callable[..., Any]) -> bytes | Bulk:
        writer = Writer(snapshot, pickler, known)
        if prefix is None:
            return writer.dump(value, what)
        writer.pickler.memo = prefix.memo
        return writer.dump(value, what, after=prefix.bulk)

    call = (target, tuple(args), dict(kwargs or {}))
    futures: Futures = {}
    data, inputs = write(call, partial(_FutureFinder, futures)), futures
    if futures and not anywhere:
        inputs = {future.key: future for future in nests.find(call, (Future,))}
        del data  # Its pieces must not count as used twice.
        data = write(nests.replace(call, (Future,), lambda x: Gap(x.key)), payload.Pickler)
    if many and isinstance(data, Bulk):
        for piece in data.pieces:
            piece.is_for_many = True
    return Call(data, inputs, futures)


def pack_prefix(objects: Sequence[object], snapshot: bool, known: Known) -> Prefix | None:
    """None if they are small, or hold futures, or cannot be pickled, which `pack` will then say."""
    futures: Futures = {}
    writer = Writer(snapshot, partial(_FutureFinder, futures), known)
    try:
        data = writer.dump(objects, "an argument")
    except TypeError:
        return None
    return None if futures or isinstance(data, bytes) else Prefix(data, writer.pickler.memo)


def dump(value: Any, what: str) -> tuple[bytes, Futures]:
    """Pickle ``value`` with a gap for each Dask future in it, and return those futures too."""
    futures: Futures = {}
    return payload.dump(value, what, partial(_FutureFinder, futures)), futures


def load(data: Packed, values: Mapping[Key, Any], pieces: Sequence[Received] = ()) -> Any:
    """Unpickle, and fill the gap of each future with what ``values`` has for its key."""
    token = _values.set(values)
    try:
        if isinstance(data, bytes):
            return pickle.loads(data)
        reference = Reference(*data)
        # The pickle is only read, while the arrays that come out of it may be changed.
        first_buffer = len(pieces) - len(reference.buffers)
        views = [
            copy_of(view) if shared and index >= first_buffer else view
            for index, (view, shared) in enumerate(pieces)
        ]
        return packing.load(reference, views)
    finally:
        _values.reset(token)


def read_reply(
    reply: Reply, who: str = "the call", transfers: Transfers | None = None
) -> tuple[Any, Exception | None]:
    """The call's result and None, or None and its exception."""
    data, failure = reply
    if failure:
        assert isinstance(data, bytes)
        error = payload.raisable(cause := payload.load_error(data), who)
        if error is not cause and NEEDS_PROCESS in getattr(cause, "__notes__", ()):
            error.args = (f"{error}. {NEEDS_PROCESS}",)
        return None, error
    try:
        if isinstance(data, bytes):
            return pickle.loads(data), None
        assert transfers is not None
        return transfers.load(data), None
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


class _FutureFinder(payload.Pickler):
    def __init__(self, futures: Futures, file: object, **options: object) -> None:
        super().__init__(file, **options)
        self._futures = futures

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, Future):
            self._futures[obj.key] = obj
            return Gap(obj.key).__reduce__()
        return super().reducer_override(obj)
