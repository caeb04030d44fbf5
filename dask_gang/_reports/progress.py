"""What an owner knows of a training, over all of its attempts."""

from __future__ import annotations

import asyncio
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

from dask_gang._errors import GangError
from dask_gang._reports.callbacks import Callbacks
from dask_gang._storage.runs import RunFolder


class Progress:
    """The reports, and the latest checkpoint with how many of them it covers.

    Any thread may call it. With a folder, `commit` and `close` wait for the disk.
    """

    def __init__(
        self, callbacks: Callbacks | None = None, path: str | os.PathLike[str] | None = None
    ) -> None:
        self.reports: list[dict[str, Any]] = []
        #: The pickle of the latest checkpoint. It is replaced, and never changed.
        self.data: bytes | memoryview | None = None
        self.attempt = -1
        #: For each attempt that went on from earlier reports, how many of them there were.
        self.resumptions: list[int] = []
        self.folder = None if path is None else RunFolder(path)
        self._callbacks = callbacks
        #: The first guards the attributes. The second is held while the disk is written.
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._closed = False
        if self.folder is not None:
            try:
                self.data, self.reports = self.folder.read()
            except BaseException:
                self.folder.close()
                raise
        #: How many reports the checkpoint covers, and how many the folder has as they are here.
        self.covered = self._stored = len(self.reports)

    @property
    def checkpoint(self) -> Any:
        """A copy of its own for each caller, or None."""
        data = self.data
        return None if data is None else pickle.loads(data)

    def begin(self) -> None:
        """Start an attempt. It will replay what came after the checkpoint, so that is dropped."""
        with self._lock:
            self.attempt += 1
            del self.reports[self.covered :]
            kept = len(self.reports)
            self.covered, self._stored = min(self.covered, kept), min(self._stored, kept)
            self.resumptions = [at for at in (*self.resumptions, kept) if 0 < at <= kept]

    def add(self, reports: list[dict[str, Any]]) -> None:
        self.reports += reports
        if self._callbacks is not None:
            self._callbacks.put(reports)

    def commit(self, attempt: int, data: bytes | memoryview, covered: int) -> None:
        with self._writing:
            with self._lock:
                self._check(attempt)
                # A rank that is behind may give a checkpoint that covers less than the last.
                kept = self._stored = min(self._stored, covered)
                new = [] if self.folder is None else self.reports[kept:covered]
            if self.folder is not None:
                self.folder.commit(attempt, data, kept, new)
            with self._lock:
                # The next attempt may have begun from the checkpoint before. The folder is whole
                # all the same, and the next commit replaces what this one has written.
                self._check(attempt)
                self.data, self.covered, self._stored = data, covered, kept + len(new)

    def _check(self, attempt: int) -> None:
        if self._closed or attempt != self.attempt:
            raise GangError("this attempt has ended, so its checkpoint is refused")

    def close(self) -> None:
        """Let another run have the folder. Repeating it does nothing."""
        with self._writing:
            if self.folder is not None and not self._closed:
                self.folder.close()
            self._closed = True

    async def off_loop(self, method: Callable[..., None], *args: object) -> None:
        """Call one of the methods that may wait for the disk."""
        if self.folder is None:
            method(*args)
        else:
            await asyncio.to_thread(method, *args)

    async def catch_up(self) -> None:
        if self._callbacks is not None:
            await self._callbacks.catch_up()
