"""Which row goes where. All of it is pure, and follows from the lengths of the partitions.

An epoch lines the partitions up and cuts that line into *lanes*, whose number does not depend on
the gang. A *slot* is the position of a row within a batch, and each lane fills its own slots of
every batch. A rank gets a consecutive range of slots, so it reads only the lanes that fill those,
and shares just one partition with its neighbour. A row's *place* is its position among all the rows
that its rank gets in the epoch.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dask_gang._data.rows import overlaps

#: The default number of lanes. In a gang of 1, 2, 3, 4, 6 or 12 ranks, no two ranks read one lane.
READERS = 12


class Seat(NamedTuple):
    """A rank's position in its gang."""

    rank: int
    size: int


class Passage(NamedTuple):
    """Rows of one partition that a rank gets from one lane, in steps of one length.

    In each step the lane gives ``stride`` rows. Of those, ``width`` go to this rank, which gets
    ``part`` rows from all lanes together. The rank's rows of the lane are numbered from 0, on
    through the steps, and the passage has the numbers ``range(low, high)``.
    """

    low: int
    high: int
    width: int
    stride: int
    part: int
    #: The position in the partition, and the place, that the row with number 0 has or would have.
    row: int
    place: int

    @property
    def length(self) -> int:
        return self.high - self.low

    def rows(self) -> Any:
        """The positions of the passage's rows in the partition's `Plan.order`: a slice or array."""
        if self.width == self.stride:
            return slice(self.row + self.low, self.row + self.high)
        return self._spread(self.row, self.stride)

    def places(self) -> Any:
        """The places of the passage's rows, which ascend."""
        return self._spread(self.place, self.part)

    def _spread(self, first: int, each_step: int) -> Any:
        import numpy as np

        step, skipped = divmod(self.low, self.width)
        steps = np.arange(step, -(-self.high // self.width))
        grid = (first + steps * each_step)[:, None] + np.arange(self.width)
        return grid.ravel()[skipped : skipped + self.high - self.low]


class Read(NamedTuple):
    """All that a rank takes from one partition."""

    #: The first step that needs rows of the partition.
    step: int
    partition: int
    #: In the order of their first steps.
    passages: list[Passage]

    @property
    def length(self) -> int:
        return sum(passage.length for passage in self.passages)


@dataclass(frozen=True)
class Plan:
    lengths: Sequence[int]
    batch_size: int
    #: None if the rows are not shuffled.
    seed: int | None = None
    drop_last: bool = False
    readers: int = READERS

    @cached_property
    def _ending(self) -> tuple[int, int]:
        full, rest = divmod(sum(self.lengths), self.batch_size)
        if self.drop_last or not rest:
            return full, self.batch_size
        # So small a remainder joins the step before: in a step of its own, some rank would get no
        # row.
        if full and rest < min(self.batch_size, max(self.readers, READERS)):
            return full, self.batch_size + rest
        return full + 1, rest

    @property
    def steps(self) -> int:
        return self._ending[0]

    def rows_in(self, step: int) -> int:
        """How many rows all ranks together get in a step."""
        return self._ending[1] if step == self.steps - 1 else self.batch_size

    def check(self, size: int) -> None:
        """Raise unless each of so many ranks gets a row in every step."""
        if self.batch_size < size:
            raise ValueError(
                f"batch_size is {self.batch_size}, which counts the rows of all ranks together. "
                f"A gang of {size} needs at least {size}."
            )
        if self.steps and (last := self.rows_in(self.steps - 1)) < size:
            advice = f" Pass readers={size}, or drop_last=True." if self.steps > 1 else ""
            raise ValueError(
                f"the last batch has {last} rows, which cannot be spread over {size} ranks.{advice}"
            )

    def part(self, step: int, seat: Seat) -> int:
        """How many rows of a step are the rank's."""
        return len(_share(self.rows_in(step), *seat))

    def place(self, step: int, seat: Seat) -> int:
        """How many rows the rank gets before a step, which may be the one after the last."""
        if 0 < step == self.steps:
            return self.place(step - 1, seat) + self.part(step - 1, seat)
        return step * self.part(0, seat)

    def order(self, epoch: int, partition: int) -> Any:
        """The order of a partition's rows, or None if they keep theirs."""
        if self.seed is None:
            return None
        return _random(self.seed, epoch, partition + 1).permutation(self.lengths[partition])

    def reads(self, epoch: int, start: int, seat: Seat) -> list[Read]:
        """What the rank has to read for the steps from ``start`` on, in the order of first use."""
        found: dict[int, list[tuple[int, Passage]]] = defaultdict(list)
        last = self.steps - 1
        for lane, pieces in enumerate(self._lanes(epoch) if start <= last else ()):
            for steps in (range(start, last), range(last, last + 1)):
                for partition, step, passage in self._passages(lane, pieces, steps, seat):
                    found[partition].append((step, passage))
        return sorted(
            Read(min(each)[0], partition, [passage for _, passage in sorted(each)])
            for partition, each in found.items()
        )

    def _slots(self, step: int, lane: int) -> range:
        return _share(self.rows_in(step), lane, self._lane_count)

    @property
    def _lane_count(self) -> int:
        return min(self.readers, self.batch_size)

    def _line(self, epoch: int) -> list[int]:
        """The partitions, in the order in which they are cut into lanes."""
        line = [partition for partition, length in enumerate(self.lengths) if length]
        if self.seed is None:
            return line
        # The line is only rotated, so the lanes stay evenly spaced all through the epoch. With a
        # random permutation, the batches of sorted data would lack some labels for long.
        turn = _random(self.seed, epoch, 0).randint(len(line))
        return line[turn:] + line[:turn]

    def _lanes(self, epoch: int) -> Iterator[list[tuple[int, int, int]]]:
        """The pieces of each lane: a partition, and the start and stop of the lane's rows in it."""
        line, low, last = self._line(epoch), 0, self.steps - 1
        starts = [0, *itertools.accumulate(self.lengths[partition] for partition in line)]
        for lane in range(self._lane_count):
            high = low + last * len(self._slots(0, lane)) + len(self._slots(last, lane))
            yield [(line[index], start, stop) for index, start, stop in overlaps(starts, low, high)]
            low = high

    def _passages(
        self, lane: int, pieces: Sequence[tuple[int, int, int]], steps: range, seat: Seat
    ) -> Iterator[tuple[int, int, Passage]]:
        """Yield the partition, the first step and the passage, for a lane within ``steps``."""
        slots, own = self._slots(steps.start, lane), _share(self.rows_in(steps.start), *seat)
        first, stride = max(slots.start, own.start), len(slots)
        if not steps or (width := min(slots.stop, own.stop) - first) <= 0:
            return
        place = self.place(steps.start, seat) + first - own.start

        def number(position: int) -> int:
            whole, rest = divmod(max(position, 0), stride)
            return min(whole * width + min(rest, width), len(steps) * width)

        # Positions in the lane are counted from the first row that the rank gets in these steps.
        position = slots.start - first - steps.start * len(self._slots(0, lane))
        for partition, start, stop in pieces:
            low, high = number(position), number(position + stop - start)
            if low < high:
                passage = Passage(low, high, width, stride, len(own), start - position, place)
                yield partition, steps.start + low // width, passage
            position += stop - start


def _share(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)


def _random(*key: int) -> Any:
    """A generator seeded by ``key``. Only `RandomState` keeps its numbers across NumPy releases."""
    import numpy as np

    return np.random.RandomState(np.random.PCG64(list(key)))
