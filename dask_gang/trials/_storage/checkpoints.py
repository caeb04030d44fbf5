"""Which `CheckpointStore` an experiment uses, what its files are called, and when they go."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from dask_gang._errors import CheckpointError, add_note
from dask_gang._reports import transfer
from dask_gang._runtime.future import Background
from dask_gang._storage.checkpoints import FOLDER, Checkpoint
from dask_gang._storage.files import PARTIAL, sync
from dask_gang._storage.store import CheckpointStore
from dask_gang.trials._storage.journal import FILE, Journal

#: The random part keeps a write that ends late from replacing a later runner's file.
NAME = re.compile(r"trial-\d+-step-\d+-[0-9a-f]{8}\.pickle")
#: An empty file, which marks a store that lies apart from its journal.
_MARK = "experiment"

PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def new_file(trial: int, step: int) -> str:
    return f"{FOLDER}/trial-{trial}-step-{step}-{os.urandom(4).hex()}.pickle"


def in_file(step: int, file: str, checksum: int) -> Checkpoint:
    return Checkpoint(step, file=file.removeprefix(f"{FOLDER}/"), checksum=checksum)


def journal_at(path: PathLike) -> Journal:
    """Check ``path``, and return the `Journal` for it. No file is touched."""
    if isinstance(path, str) and "://" in path and not path.startswith(("file://", "local://")):
        # Each record is appended before the runner acts, and a lock keeps out other runners.
        raise ValueError(
            f"path cannot be a {path.partition('://')[0]}:// URL, because a journal needs a file "
            "system that can append and lock. Give a folder on this machine as path, and the URL "
            "as checkpoint_path: the workers then keep the checkpoints there."
        )
    if (store := CheckpointStore(path)).in_memory or store.folder is None:
        raise TypeError(f"path must be the path of a folder, not {path!r}")
    return Journal(store.folder)


def store_of(id: str, path: PathLike | None, url: str | None, options: Options) -> CheckpointStore:
    """The store of experiment ``id``. ``url`` is its ``checkpoint_path``. No file is touched."""
    if url is None:
        return CheckpointStore(path, options)
    if not isinstance(url, str) or "://" not in url:
        raise ValueError("checkpoint_path must be a URL, such as s3://bucket/checkpoints")
    if path is None:
        raise ValueError("checkpoint_path needs a path, for the journal that names the checkpoints")
    return CheckpointStore(below(url, id), options)  # So experiments can share a URL.


def below(url: str, name: str) -> str:
    folder, mark, query = url.partition("?")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"


def mark(store: CheckpointStore) -> None:
    store.write(_MARK, [b""])


def check_reaches(store: CheckpointStore, who: str) -> None:
    """Raise unless the store holds the experiment's journal or its marker file.

    The same URL may lead elsewhere on another machine, or with other ``storage_options``.
    """
    if store.size_of(FILE) is None and store.size_of(_MARK) is None:
        raise CheckpointError(
            f"{who} does not find the experiment at {store}. "
            "The client and every worker must reach the same storage by this URL."
        )


@contextmanager
def resuming(trial: int) -> Iterator[None]:
    """Add the remedy to a `CheckpointError` that occurs while a trial's checkpoint is read."""
    try:
        yield
    except CheckpointError as error:
        add_note(
            error,
            f"Trial {trial} needs this checkpoint. If the file is beyond repair, delete it and "
            "restore with retry_errors=True, which runs the trial from step 1.",
        )
        raise


class TrialFiles:
    """The runner's use of the store. Its methods run on the event loop, and never block it."""

    def __init__(self, store: CheckpointStore, journal: Journal | None) -> None:
        self.store = store
        self._journal = journal
        self._listing: asyncio.Task[None] | None = None

    async def write(self, trial: int, step: int, frames: list[memoryview]) -> Checkpoint:
        if self.store.in_memory:
            return Checkpoint(step, await transfer.join(frames))
        name, loop = new_file(trial, step), asyncio.get_running_loop()
        writing = loop.run_in_executor(None, self.store.write, name, frames)
        try:
            return in_file(step, name, (await asyncio.shield(writing)).checksum)
        except asyncio.CancelledError:  # The thread goes on, and no record will name its file.
            self._deletions.start(self._discard_once_written(writing, name))
            raise

    async def read(self, saved: Checkpoint) -> bytes | memoryview:
        return await asyncio.to_thread(self.store.read, saved.blob) if saved.file else saved.data

    def discard(self, checkpoint: Checkpoint) -> None:
        """Delete, in the background, a checkpoint that the journal no longer needs."""
        if checkpoint.file:
            self._deletions.start(asyncio.to_thread(self._delete, [checkpoint.blob.file]))

    def keep_only(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Delete all other checkpoint files, which crashes and stopped trials leave behind.

        Call it only while no trial runs.
        """
        if self._journal is not None and (lock := self._journal.lock) is not None:
            kept = {checkpoint.blob.file for checkpoint in checkpoints}
            self._listing = self._deletions.start(self._sweep(kept, self._journal, lock))

    async def wait_until_writable(self) -> None:
        """Wait until `keep_only` has listed the files, or it might delete a new one too."""
        if self._listing is not None and not self._listing.done():
            await asyncio.wait([self._listing])

    async def settle(self) -> None:
        """Wait until what was discarded is gone."""
        while self._deletions.tasks:
            await asyncio.wait(self._deletions.tasks)

    @cached_property
    def _deletions(self) -> Background:
        return Background(asyncio.get_running_loop())

    async def _sweep(self, kept: set[str], journal: Journal, lock: object) -> None:
        with suppress(CheckpointError):
            names = set(await asyncio.to_thread(self.store.names, FOLDER)) - kept
            ours = [n for n in names if NAME.fullmatch(n.split("/")[-1].removesuffix(PARTIAL))]
            # If the lock was released meanwhile, the files may be another runner's.
            if ours and journal.lock is lock:
                self._deletions.start(asyncio.to_thread(self._delete, ours))

    def _delete(self, names: list[str]) -> None:
        assert self._journal is not None
        with suppress(OSError):
            sync(self._journal.path)  # The record that replaces a file goes to the disk first.
            self.store.delete(names)

    async def _discard_once_written(self, writing: asyncio.Future[Any], name: str) -> None:
        with suppress(CheckpointError):
            await writing
            await asyncio.to_thread(self._delete, [name])
