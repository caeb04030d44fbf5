"""Keeps snapshots of ``working_dir`` on the scheduler's disk, as tar files named by digest.

Those that detached jobs need stay, and so do the few most recently used others.
"""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from dask_gang._channel.scheduler import Hub
from dask_gang._code.messages import ReadArchive
from dask_gang._errors import GangError
from dask_gang._jobs import disk

#: How many snapshots stay although no job needs them, so that they are not sent again.
_KEPT = 4


class Archives:
    def __init__(self, hub: Hub, storage: disk.Disk) -> None:
        self._hub, self._disk = hub, storage
        #: For each digest, how many detached jobs and running transfers need that snapshot.
        self.users = Counter[str]()
        self._fetches: dict[tuple[str, str], asyncio.Task[GangError | None]] = {}

    async def read(self, message: ReadArchive) -> bytes:
        read = partial(self._read, message.digest, message.offset)
        self.users[message.digest] += 1
        try:
            if not message.offset or (chunk := await self._disk.apart(read)) is None:
                await self.fetch(message.digest, message.client)
                chunk = await self._disk.apart(read)
        finally:
            self.users[message.digest] -= 1
        assert chunk is not None
        return chunk

    async def fetch(self, digest: str, client: str) -> None:
        """Return once the snapshot is on the disk, fetching it from ``client`` if necessary.

        Fetches are not shared between clients, since another client may be frozen.
        """
        if (running := self._fetches.get((digest, client))) is None:
            running = self._hub.background.start(self._fetch(digest, client))
            self._fetches[digest, client] = running
        await asyncio.wait([running])
        if error := running.result():
            raise error

    def sweep(self) -> None:
        self.users += Counter()  # This drops the zeros.
        self._disk.in_order(self._sweep)

    async def _fetch(self, digest: str, client: str) -> GangError | None:
        async def next_chunk(offset: int) -> bytes:
            if (peer := self._hub.clients.get(client)) is None:
                raise GangError("the snapshot of working_dir is lost, and its client has left")
            return await peer.ask(ReadArchive(digest, client, offset))

        try:
            if not await self._disk.in_order(partial(self._touch, digest)):
                await self._disk.fill(partial(self._path, digest), next_chunk)
                self.sweep()
        except GangError as error:
            return error
        finally:
            del self._fetches[digest, client]
        return None

    def _path(self, digest: str) -> Path:
        return self._disk.root / "code" / f"{digest}.tar"

    def _read(self, digest: str, offset: int) -> bytes | None:
        return disk.read(self._path(digest), offset)

    def _touch(self, digest: str) -> bool:
        with suppress(FileNotFoundError):
            os.utime(self._path(digest))
            return True
        return False

    def _sweep(self) -> None:
        files = sorted((self._disk.root / "code").glob("*.tar*"), key=os.path.getmtime)
        spare = [file for file in files if not self.users[file.name.partition(".")[0]]]
        whole = [file for file in spare if file.suffix == ".tar"]
        for file in set(spare) - set(whole[-_KEPT:]):
            file.unlink()
