"""What the scheduler tells ``distribute`` about the tasks that made its collections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_gang._channel.messages import Question


class Effect:
    """What a task can do to rows, in the words of the error that names it."""

    SORT = "a sort"
    MERGE = "a merge"
    SAMPLE = "a random sample"
    DEDUPLICATION = "drop_duplicates"
    SHUFFLE = "a shuffle"
    #: An inner merge that needs no shuffle.
    LOOKUP = "an inner merge"
    #: The name of a user's function follows. It might be random.
    FUNCTION = "the function"
    #: After this, the index no longer tells which row is which.
    NEW_INDEX = "a new index"
    FRAME = "a step of a dataframe"


#: The effects of each group of tasks that a collection stems from.
Lineage = Mapping[str, Sequence[str]]


class TraceRows(Question[Sequence[Lineage]]):
    #: The keys of each collection's partitions.
    collections: Sequence[Sequence[Key]]
