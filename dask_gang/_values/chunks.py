"""Cuts pieces into the chunks that the scheduler relays. Small pieces share a chunk."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dask_gang._values.pieces import Label

#: For each span in it, the id of the piece and where in that it starts and ends.
Chunk = Sequence[tuple[str, int, int]]

#: Each chunk costs two of Dask's RPCs, which outweigh the bytes of a smaller one. A larger one
#: would hold up the scheduler's loop for longer.
_BYTES = 2**23


def cut(labels: Iterable[Label]) -> Iterator[Chunk]:
    """A piece is always cut at the same places, whichever others travel with it."""
    chunk, used = list[tuple[str, int, int]](), 0
    for id, size in labels:
        for start in range(0, size, _BYTES):
            length = min(size - start, _BYTES)
            if used + length > _BYTES:
                yield chunk
                chunk, used = [], 0
            chunk.append((id, start, start + length))
            used += length
    if chunk:
        yield chunk


def join(parts: Sequence[memoryview]) -> memoryview:
    """The frame of a chunk. One for each span would cost the scheduler more than the bytes do."""
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def split(chunk: Chunk, frame: memoryview) -> Iterator[tuple[str, int, memoryview]]:
    """The piece, start and data of each span."""
    for id, start, end in chunk:
        yield id, start, frame[: end - start]
        frame = frame[end - start :]
