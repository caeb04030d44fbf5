"""`Batches`, and the `Epoch` that a rank gets of it."""

from __future__ import annotations

import math
import uuid
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import dask
from distributed import Client, Future

from dask_gang import _arguments
from dask_gang._dask.client import runs_on
from dask_gang._data import sources
from dask_gang._data._dask.recipes import client_behind
from dask_gang._data.batches import partitions, survey, tensors
from dask_gang._data.batches.plan import READERS, Plan, Seat
from dask_gang._data.batches.stream import stream
from dask_gang._data.parts import fetch
from dask_gang._hosting.call import wait_for_inputs
from dask_gang._hosting.kept import Kept
from dask_gang._runtime import clients
from dask_gang._runtime.loops import running_loop
from dask_gang._runtime.scope import block_for, step_aside

#: A page for XGBoost has at least this many values. XGBoost needs some 50 bytes for each value
#: while it makes the page's bins.
_PAGE_VALUES = 2**19


# `Batches` is a dataclass so that `_jobs.identity` sees its options, and a job's folder is not
# resumed with other ones.
@dataclass(init=False, eq=False)
class Batches:
    """Streams collections into ranks, as the same batches on a gang of any size.

    It is an ordinary argument of a gang's function. Making it computes each partition once, in
    Dask's tasks, to count and hash its rows. An asynchronous client does not wait for that, unless
    you ``await`` the object. ``len(batches)`` is the number of steps in an epoch.

    Parameters
    ----------
    *collections
        What `Gang.distribute` takes, lazy or persisted, and paired in the same way.
    batch_size
        The rows of all ranks together in a step. The last step has what is left. If that is less
        than ``readers`` and than 12, it goes to the step before, so that each rank gets a row.
    shuffle, seed
        Give each epoch an order of its own, which follows from the seed and the epoch's number.
    drop_last
        Leave out the rows that do not fill a batch.
    readers
        From how many places in the data every batch takes rows. More mix better, and the gang
        holds one partition for each. A gang whose size divides it reads nothing twice but one
        partition between two ranks. Like the other options, it is part of what fixes the order.
    categories
        Other batches, such as those for training. Columns of the same name keep their codes.
    client
        By default that of a persisted collection, or else the current one. Without any, the
        partitions are counted on local threads.
    """

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    readers: int

    def __init__(
        self,
        *collections: Any,
        batch_size: int = 256,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        readers: int = READERS,
        categories: Batches | None = None,
        client: Client | None = None,
    ) -> None:
        if not collections:
            raise TypeError("Batches needs at least one array or dataframe")
        self.shuffle = _arguments.flag(shuffle, "shuffle")
        self.drop_last = _arguments.flag(drop_last, "drop_last")
        if categories is not None and not isinstance(categories, Batches):
            raise TypeError(f"categories must be Batches, not {_arguments.shown(categories)}")
        self.batch_size = _arguments.whole_number(batch_size, "batch_size", minimum=1)
        self.seed = _arguments.whole_number(seed, "seed", minimum=0)
        self.readers = _arguments.whole_number(readers, "readers", minimum=1)
        self._token = uuid.uuid4().hex
        inputs = [sources.check(each, "Batches", "Batches") for each in collections]
        earlier: Any = getattr(categories, "_found", None)
        needs_client = isinstance(earlier, Future) or any(map(dask.is_dask_collection, inputs))
        clients.check_client(client)
        if needs_client:
            with suppress(ValueError):  # There is no client, so local threads count the rows.
                client = clients.find_client(client or client_behind(inputs))
            step_aside()
        self._recipe, held, found = survey.start(client, inputs, earlier)
        #: The survey, or its future.
        self._found: Any = found
        self._kept = Kept(held)
        if client is not None and isinstance(self._found, Future):
            work = partial(self._receive, client, block_for(client).gang)
            if runs_on(client, running_loop()):
                clients.start(client, work)
            else:
                clients.call_sync(client, work)

    async def _receive(self, client: Client, gang: str | None) -> None:
        if isinstance(future := self._found, Future):
            await wait_for_inputs(client, [future], gang)
            self._found = await fetch(client, future)

    def __await__(self) -> Generator[Any, None, Batches]:
        if isinstance(self._found, Future):
            client = clients.find_client(self._found.client)
            work = partial(self._receive, client, block_for(client).gang)
            yield from clients.call_async(client, work).__await__()
        return self

    @property
    def _survey(self) -> survey.Survey:
        if isinstance(future := self._found, Future):
            if future.client is not None and runs_on(future.client, running_loop()):
                raise TypeError("the rows are not counted yet: use batches = await Batches(...)")
            self._found = partitions.fetch([future.key])[future.key]
        return cast(survey.Survey, self._found)

    @cached_property
    def _plan(self) -> Plan:
        lengths = self._survey[partitions.leader(self._survey)].lengths
        seed = self.seed if self.shuffle else None
        return Plan(lengths, self.batch_size, seed, self.drop_last, self.readers)

    def __len__(self) -> int:
        return self._plan.steps

    def of(self, rank: Any, epoch: int = 0, start: int = 0) -> Epoch:
        """This rank's part of the steps from ``start`` to ``len(batches) - 1``.

        It is no collective. One collection gives bare batches, and several give tuples. The parts
        of one step differ by one row at most, and in rank order they are the same on any gang.

        Parameters
        ----------
        rank
            A `Rank`. With None, or a trial, you get whole batches.
        epoch
            It chooses the order, if the rows are shuffled.
        start
            How many steps to skip. Partitions that only those steps need are not read.
        """
        seat = seat_of(rank)
        epoch = _arguments.whole_number(epoch, "epoch", minimum=0)
        start = _arguments.whole_number(start, "start", minimum=0)
        self._plan.check(seat.size)
        if start > len(self):
            raise ValueError(f"start is {start}, but an epoch has only {len(self)} steps")
        return Epoch(self, seat, epoch, start)

    def weight(self, rank: Any, step: int) -> float:
        """The factor for a rank's mean loss, so that the mean over ranks is that over all rows.

        DDP gives each rank the same weight, though their parts of a step may differ by a row.
        """
        seat, step = seat_of(rank), _arguments.whole_number(step, "step", minimum=0)
        if step >= len(self):
            raise ValueError(f"step is {step}, but an epoch has only {len(self)} steps")
        return self._plan.part(step, seat) * seat.size / self._plan.rows_in(step)

    def _pages(self, seat: Seat) -> Generator[list[Any], None, None]:
        """For XGBoost: the rank's even share of the rows, in order, in pages that save memory."""
        lengths, width = self._plan.lengths, sum(column.width for column in self._survey)
        # Large pages take memory while they are read, and training takes some for each page. The
        # sum is least if a page's size grows with the square root of the data's.
        values = max(64 * math.isqrt(sum(lengths) * width // seat.size), _PAGE_VALUES)
        page = max(values // width, READERS)
        plan = Plan(lengths, page * seat.size, readers=seat.size)
        plan.check(seat.size)
        return stream(self._recipe, self._survey, plan, 0, 0, seat, ahead=1)

    def __iter__(self) -> Iterator[Any]:
        # Raise at the first next(), not here: Lightning calls iter() on a data loader before it
        # lets us replace the loader.
        yield from ()
        raise TypeError(
            "each rank would get all rows. Iterate over batches.of(rank, epoch), or give the "
            "batches to dask_gang.lightning.Trainer."
        )

    def __dask_tokenize__(self) -> str:
        return self._token

    def __deepcopy__(self, memo: object) -> Batches:
        return self  # A copy would lose the futures, since `Kept` copies as empty.


def seat_of(rank: Any) -> Seat:
    if rank is None or (hasattr(rank, "report") and not hasattr(rank, "size")):
        return Seat(0, 1)
    index, size = getattr(rank, "index", None), getattr(rank, "size", None)
    if not isinstance(index, int) or not isinstance(size, int) or not 0 <= index < size:
        raise TypeError(
            f"rank must be the first argument of a gang's function, not {_arguments.shown(rank)}"
        )
    return Seat(index, size)


class Epoch:
    """A rank's batches, as `Batches.of` returns them. Each loop over it reads them anew."""

    def __init__(
        self, batches: Batches, seat: Seat, epoch: int, start: int, floats: Any = None
    ) -> None:
        self._batches, self._seat, self._epoch, self._start = batches, seat, epoch, start
        #: For tensors, the type of their floating-point numbers.
        self._floats = floats
        self._begun: Iterator[Any] | None = None

    def torch(self, dtype: Any = None) -> Epoch:
        """The same batches as tensors on the CPU.

        Floating-point numbers get ``dtype``, by default torch's. So do pandas' nullable numbers,
        with NaN for what is missing. Other integers stay, and categories become their codes.
        A column of lists becomes several columns, and sparse rows become dense.
        """
        import torch

        dtype = torch.get_default_dtype() if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point type of torch, not {dtype!r}")
        return Epoch(self._batches, self._seat, self._epoch, self._start, dtype)

    def _at(self, epoch: int, start: int) -> Epoch:
        return Epoch(self._batches, self._seat, epoch, start, self._floats)

    def __len__(self) -> int:
        return len(self._batches) - self._start

    def __iter__(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or self._read()

    def __next__(self) -> Any:
        """Take one batch. The next ``for`` loop goes on after the batches taken in this way."""
        self._begun = self._begun or self._read()
        return next(self._begun)

    def _read(self) -> Iterator[Any]:
        batches, floats = self._batches, self._floats
        if any(runs_on(future.client, running_loop()) for future in batches._kept.futures):
            raise TypeError("reading these batches would block the loop of their client")
        convert = None if floats is None else partial(tensors.as_tensor, floats=floats)
        where = batches._plan, self._epoch, self._start, self._seat
        with closing(stream(batches._recipe, batches._survey, *where, convert)) as steps:
            for tables in steps:
                if floats is not None:
                    tables = [tensors.dense(table, floats) for table in tables]
                yield tuple(tables) if len(tables) > 1 else tables[0]
