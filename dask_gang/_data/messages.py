"""What client, scheduler and workers ask each other about data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key

from dask_gang._channel.messages import Message, Question
from dask_gang._data.lineage import Lineage

#: The workers that hold each piece.
Holders = Mapping[Key, Sequence[str]]


class TraceRows(Question[Sequence[Lineage]]):
    """Asks the scheduler for each collection's lineage, given the keys of its partitions."""

    collections: Sequence[Sequence[Key]]


class CheckData(Question[None]):
    """Asks the scheduler to check a gang's ``data``. The fields are those of its `Parts`."""

    keys: Sequence[Sequence[Key]]
    tables: Sequence[int]


class LocatePieces(Question[Sequence[Sequence[str]]]):
    """Asks the scheduler which workers hold each key. A key that is being computed has none."""

    keys: Sequence[Key]


class AwaitsPieces(Message):
    """To the scheduler, for `status`: a reader of `Batches` waits for Dask to compute ``keys``."""

    #: Tells this wait from others. A message without ``keys`` ends the wait with its id.
    id: str
    #: The id of the lease under which the reader runs, and the reader in words, such as a rank.
    gang: str
    who: str
    keys: Sequence[Key]


class MeasurePiece(Question[Any]):
    """To a worker. The answer has the fields of a `Measure`, or is None if the piece is gone."""

    holders: Holders
    with_index: bool


class FingerprintPieces(Question[Any]):
    """To a worker. The answer is None if a piece is gone.

    Otherwise the answer has the fingerprint of the pieces, and whether all of them are tables.
    """

    holders: Holders
    any_order: bool
    #: If set, a value that is no table gets the fingerprint 0, and so always counts as unchanged.
    only_tables: bool = False
