"""Blocks: the bytes of a piece, in ordinary memory or in a segment that its host shares."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from dask_gang._dask.buffers import copy_of, empty_buffer
from dask_gang._runtime import settings
from dask_gang._values import segments
from dask_gang._values.pickling import SMALL, flat
from dask_gang._values.segments import STEP, Segment

#: Where another process finds a block: the path of the segment, its name, and the block's offset.
Place = tuple[str, str, int]

#: This many of a value's largest blocks get a segment each, so that each is freed by itself.
_APART = 8


def host() -> str | None:
    """A name that is equal for processes that may share memory, or None if this one may not."""
    may = sys.platform == "linux" and settings.SHARED_MEMORY.get()
    return segments.host_of(os.getuid()) if may else None


class Block:
    """Bytes in ordinary memory, which nobody changes once they are all there."""

    #: Whether several calls get this block. Each of them then needs bytes of its own to change.
    is_for_many = False

    def __init__(self, view: memoryview) -> None:
        self.size = view.nbytes
        self._view = view

    def view(self) -> memoryview:
        """The whole block, only for reading."""
        self._view = flat(self._view)
        return self._view

    def own(self) -> memoryview:
        """The whole block, for the caller to keep and to change."""
        return copy_of(self.view()) if self.is_for_many else self.view()

    def read(self, start: int, end: int) -> memoryview:
        return self.view()[start:end]

    def write(self, start: int, data: memoryview) -> None:
        self._view[start : start + len(data)] = data


class SharedBlock(Block):
    """Bytes in a segment. Its views do not keep the descriptor open."""

    def __init__(self, segment: Segment, offset: int, size: int) -> None:
        self.segment, self.offset, self.size = segment, offset, size

    def view(self) -> memoryview:
        return (self.segment.map if self.size >= SMALL else self.segment.read)(
            self.offset, self.size
        )

    def own(self) -> memoryview:
        # A mapping keeps its whole segment alive. That is wanted if others share the value, but is
        # a leak if the caller keeps only a small part of each of many values.
        if self.is_for_many or 2 * self.size >= self.segment.size:
            return self.view()
        return self.read(0, self.size)

    def read(self, start: int, end: int) -> memoryview:
        return self.segment.read(self.offset + start, min(end, self.size) - start)

    def write(self, start: int, data: memoryview) -> None:
        self.segment.write(self.offset + start, data)


def may_share() -> bool:
    return host() is not None and segments.has_room()


def allocate(sizes: Sequence[int]) -> list[Block]:
    """Empty blocks, which are shared if they can be. They take no memory until they are written."""
    if may_share():
        with suppress(OSError):  # A limit on the size of files applies to segments too.
            return [*_allocate_shared(sizes)]
    return [Block(empty_buffer(size)) for size in sizes]


def shared_copies(blocks: Sequence[Block]) -> list[SharedBlock]:
    """The blocks, with a shared copy in place of each that is not shared. This can be slow."""
    copies = iter(_allocate_shared([one.size for one in blocks if type(one) is Block]))
    shared = []
    for block in blocks:
        if not isinstance(block, SharedBlock):
            original, block, start = block, next(copies), 0
            block.is_for_many = original.is_for_many
            for part in _parts_of(original._view):
                block.write(start, part)
                start += len(part)
        shared.append(block)
    return shared


def places_of(blocks: Sequence[Block]) -> list[Place] | None:
    """Where another process can `borrow` the blocks while they live. None unless all are shared."""
    shared = [block for block in blocks if isinstance(block, SharedBlock)]
    if len(shared) < len(blocks):
        return None
    found = {segment: segment.whereabouts() for segment in {block.segment for block in shared}}
    return [(*found[block.segment], block.offset) for block in shared]


def borrow(places: Sequence[Place], sizes: Sequence[int]) -> list[Block]:
    """Open the blocks of another process. Raise an OSError if that is not possible."""
    opened = {where: Segment.open(*where) for where in {place[:2] for place in places}}
    blocks: list[Block] = [
        SharedBlock(opened[place[:2]], place[2], size)
        for place, size in zip(places, sizes, strict=True)
    ]
    return sparing_descriptors(blocks)


def sparing_descriptors(blocks: list[Block]) -> list[Block]:
    """Newly arrived blocks, detached from their segments if too many descriptors are open."""
    return blocks if segments.has_room() else [Block(block.own()) for block in blocks]


def _parts_of(view: memoryview) -> Iterator[memoryview]:
    """Yield the view's bytes in order. A strided array is copied a few rows at a time."""
    if view.c_contiguous:
        yield view
        return
    array: Any = view.obj
    rows = max(STEP * len(array) // view.nbytes, 1)
    for start in range(0, len(array), rows):
        part = sys.modules["numpy"].ascontiguousarray(array[start : start + rows])
        yield memoryview(part.reshape(-1).view("u1"))


def _allocate_shared(sizes: Sequence[int]) -> list[SharedBlock]:
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    large = [index for index in order if sizes[index] >= SMALL]
    # Readers copy small blocks, so those get their own segment, which no mapping keeps alive.
    groups = [*([index] for index in large[:_APART]), large[_APART:], order[len(large) :]]
    blocks: dict[int, SharedBlock] = {}
    for group in filter(None, groups):
        offsets, end = [], 0
        for index in group:
            offsets.append(end + -end % mmap.ALLOCATIONGRANULARITY)
            end = offsets[-1] + sizes[index]
        segment = Segment.create(end)
        for index, offset in zip(group, offsets, strict=True):
            blocks[index] = SharedBlock(segment, offset, sizes[index])
    return [blocks[index] for index in range(len(sizes))]
