"""Makes a rank's batches ahead of time, on threads of its own and in bounded memory.

*Reader* threads compute partitions and cut them into `chunks`. One *joiner* thread joins the chunks
of a block of steps, while the rank uses the block before.
"""

from __future__ import annotations

import contextvars
import itertools
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from dask_gang._data.batches import chunks
from dask_gang._data.batches.partitions import Partitions, empty_partitions
from dask_gang._data.batches.plan import Plan, Read, Seat
from dask_gang._data.batches.survey import Recipe, Survey
from dask_gang._errors import GangError
from dask_gang._runtime.future import Future
from dask_gang._runtime.scope import current_scope
from dask_gang._runtime.waiting import block

T = TypeVar("T")

#: A block has about this many values at most. Smaller blocks cost more calls of pandas.
_BLOCK_VALUES = 2**20
#: A block has this many steps at most, since all its batches are made ahead of time.
_BLOCK_STEPS = 512

#: The chunks of one partition, by the number of their block.
_Chunks = dict[int, list[chunks.Chunk]]


class _Threads:
    """A pool of threads, apart from Dask's. Its calls run in a copy of the submitter's context."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "dask-gang: batches")
        self._futures: set[Future[Any]] = set()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        def run() -> None:
            try:
                future._settle(function(*args))
            except BaseException as error:
                future._settle(error=error)

        self._futures.add(future := Future[T]())
        future.add_done_callback(self._futures.discard)
        self._pool.submit(contextvars.copy_context().run, run)
        return future

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for future in list(self._futures):
            future.cancel()


def stream(
    recipe: Recipe,
    survey: Survey,
    plan: Plan,
    epoch: int,
    start: int,
    seat: Seat,
    convert: Callable[[Any], Any] | None = None,
    ahead: int = 2,
) -> Generator[list[Any], None, None]:
    """Yield the rank's rows of each collection for each step. ``convert`` gets whole blocks.

    The rank reads ``ahead`` partitions at a time, and holds that many more than it has lanes. It
    also keeps the rows with which a lane ends, if the next lane begins in their partition.

    Partitions that were counted as empty are computed too, to check that they still are. The ranks
    divide them, and each spreads its share over its blocks so that no step waits for all of them.
    """
    lanes = -(-plan.readers // seat.size)
    partitions = Partitions(recipe, survey, lanes)
    empty = empty_partitions(survey)[seat.rank :: seat.size]
    if not plan.steps:
        for index in empty:
            partitions.check_empty(index)
    if not (unread := deque(plan.reads(epoch, start, seat))):
        return
    largest = max(read.length for read in unread)
    most = min(_BLOCK_VALUES // sum(column.width for column in survey), largest)
    each = min(max(most // plan.part(start, seat), 1), _BLOCK_STEPS)
    firsts = [*range(start, plan.steps, each), plan.steps]
    edges = [plan.place(step, seat) for step in firsts]
    readers, joiner = _Threads(ahead), _Threads(1)
    #: Each partition that is being read or used, with its chunks.
    begun: list[tuple[Read, Future[_Chunks]]] = []
    #: The place that the rank would reach with the rows of all the partitions begun so far.
    wanted = edges[0]

    def read(what: Read) -> _Chunks:
        tables = partitions.read(what.partition)
        return chunks.cut(tables, plan.order(epoch, what.partition), what, edges)

    def check(index: int) -> _Chunks:
        partitions.check_empty(index)
        return {}

    def make(number: int, needed: Sequence[Future[_Chunks]]) -> list[list[Any]]:
        tables = chunks.join([chunk for made in needed for chunk in made.result().pop(number, ())])
        indexers = [getattr(t, "iloc", t) for t in (map(convert, tables) if convert else tables)]
        steps = range(firsts[number], firsts[number + 1] + 1)
        cuts = itertools.pairwise(plan.place(step, seat) - edges[number] for step in steps)
        return [[indexer[low:high] for indexer in indexers] for low, high in cuts]

    def prepare(number: int) -> Future[list[list[Any]]]:
        nonlocal wanted
        limit = edges[number] + (lanes + ahead) * largest
        while unread and (
            unread[0].step < firsts[number + 1] or wanted + unread[0].length <= limit
        ):
            # Only the first passage counts. Rows that the end of the previous lane needs are kept
            # until the epoch ends, and counting them would keep the next partitions from being
            # read.
            wanted += (what := unread.popleft()).passages[0].length
            begun.append((what, readers.submit(read, what)))
        for index in empty[number :: len(firsts) - 1]:  # The next block waits for these checks.
            due = Read(min(firsts[number + 1], plan.steps - 1), index, [])
            begun.append((due, readers.submit(check, index)))
        begun[:] = [(what, made) for what, made in begun if not _is_used_up(made)]
        needed = [made for what, made in begun if what.step < firsts[number + 1]]
        return joiner.submit(make, number, needed)

    def close() -> None:
        partitions.close()
        readers.close()
        joiner.close()
        begun.clear()

    # A traceback or ``rank.state`` can keep this generator from ending with its rank.
    if (scope := current_scope()) is not None:
        scope.on_end(close)
    try:
        coming = prepare(0)
        for number, steps in enumerate(itertools.pairwise(firsts)):
            if scope is not None and scope.ended:
                raise GangError(
                    f"this loop has ended with {scope.label}. Go on with batches.of(rank, "
                    f"epoch={epoch}, start={steps[0]})."
                )
            block(coming._when_done)
            batches = coming.result()
            if steps[1] < plan.steps:
                coming = prepare(number + 1)
            batches.reverse()
            while batches:  # Freeing them all at once would hold up one step.
                yield batches.pop()
    finally:
        close()
        if scope is not None:
            scope.forget(close)


def _is_used_up(partition: Future[_Chunks]) -> bool:
    return partition.done() and partition.exception() is None and not partition.result()
