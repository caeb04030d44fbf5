"""Where pickled states are kept: in the client's memory, or in files beside a journal.

The journal, of an experiment or of a run, is the file that names the checkpoints that count.
"""

from __future__ import annotations

import asyncio
import re
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from dask_gang._errors import GangError
from dask_gang._runtime.future import Background
from dask_gang._storage.files import PARTIAL, sync, write_atomically

FOLDER = "checkpoints"
#: The random part keeps a write that ends late from replacing a later runner's file.
NAME = re.compile(r"(trial|attempt)-\d+-step-\d+-[0-9a-f]{8}\.pickle")


@dataclass(frozen=True)
class Checkpoint:
    """The state after ``step`` steps: ``data`` itself, or a file and its checksum."""

    step: int
    data: bytes = field(default=b"", repr=False)
    file: str = ""
    checksum: int = 0


class Checkpoints:
    """Keeps them in memory if there is no journal. The coroutines do their I/O off the loop.

    Each comes from a trial, or an attempt of a run, with a ``number``.
    """

    def __init__(self, journal: Path | None, kind: Literal["trial", "attempt"] = "trial") -> None:
        self._journal = journal
        self._kind = kind

    async def write(self, number: int, step: int, data: bytes | memoryview) -> Checkpoint:
        if self._journal is None:
            return Checkpoint(step, bytes(data))
        loop = asyncio.get_running_loop()
        writing = loop.run_in_executor(None, self.write_file, number, step, data)
        try:
            return await asyncio.shield(writing)
        except asyncio.CancelledError:  # The thread goes on, and no record will name its file.
            self._deletions.start(self._discard_once_written(writing))
            raise

    async def read(self, saved: Checkpoint) -> bytes:
        return await asyncio.to_thread(self.read_file, saved) if saved.file else saved.data

    def has(self, checkpoint: Checkpoint) -> bool:
        return (self._folder / checkpoint.file).exists()

    def read_file(self, checkpoint: Checkpoint) -> bytes:
        path = self._folder / checkpoint.file
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise GangError(f"the checkpoint {path} is missing") from None
        if zlib.crc32(data) != checkpoint.checksum:
            raise GangError(f"the checkpoint {path} is damaged")
        return data

    def write_file(self, number: int, step: int, data: bytes | memoryview) -> Checkpoint:
        name = f"{self._kind}-{number}-step-{step}-{uuid.uuid4().hex[:8]}.pickle"
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / name, data)
        return Checkpoint(step, file=name, checksum=zlib.crc32(data))

    def delete_file(self, checkpoint: Checkpoint) -> None:
        assert self._journal is not None
        with suppress(OSError):
            sync(self._journal)  # The record that replaces it goes to the disk first.
            (self._folder / checkpoint.file).unlink()

    def discard(self, checkpoint: Checkpoint) -> None:
        """Drop one that the journal no longer needs."""
        if checkpoint.file:
            self._deletions.start(asyncio.to_thread(self.delete_file, checkpoint))

    async def settle(self) -> None:
        """Wait until what was discarded is gone."""
        if self._deletions.tasks:
            await asyncio.wait(self._deletions.tasks)

    def keep_only(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Delete what a crash left behind."""
        files = {checkpoint.file for checkpoint in checkpoints}
        for path in list(self._folder.glob(f"{self._kind}-*")):
            if path.name not in files and NAME.fullmatch(path.name.removesuffix(PARTIAL)):
                with suppress(OSError):
                    path.unlink()

    @property
    def _folder(self) -> Path:
        assert self._journal is not None
        return self._journal.parent / FOLDER

    @cached_property
    def _deletions(self) -> Background:
        return Background(asyncio.get_running_loop())

    async def _discard_once_written(self, writing: asyncio.Future[Checkpoint]) -> None:
        with suppress(OSError):
            await asyncio.to_thread(self.delete_file, await writing)
