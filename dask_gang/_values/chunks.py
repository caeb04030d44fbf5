"""Cuts pieces into the chunks that the scheduler relays. Small pieces share a chunk."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dask_gang._values.pieces import Label

#: The spans in one chunk: for each, the id of a piece, and the start and end within that piece.
Chunk = Sequence[tuple[str, int, int]]

#: The size of a chunk. Each costs two of Dask's RPCs, which would outweigh the bytes of a smaller
#: chunk. A larger one would hold up the scheduler's event loop for longer.
_BYTES = 2**23


def cut(labels: Iterable[Label]) -> Iterator[Chunk]:
    """Yield the chunks. A piece is always cut at the same places, whatever travels with it."""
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
    """Join a chunk's spans into one frame. A frame each would cost the scheduler more."""
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def split(chunk: Chunk, frame: memoryview) -> Iterator[tuple[str, int, memoryview]]:
    """The piece, start and data of each span."""
    for id, start, end in chunk:
        yield id, start, frame[: end - start]
        frame = frame[end - start :]
