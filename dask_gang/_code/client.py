"""Gives the scheduler the snapshots that this process has taken."""

from __future__ import annotations

import asyncio

from dask_gang import _archive
from dask_gang._channel.client import Channel
from dask_gang._code.messages import ReadArchive
from dask_gang._errors import GangError

_CHUNK = 2**20


async def _read_archive(message: ReadArchive) -> bytes:
    if (archive := _archive.archives.get(message.digest)) is None:
        raise GangError("the client no longer has the snapshot of working_dir")
    return await asyncio.to_thread(archive.read, message.offset, _CHUNK)


Channel.answerers[ReadArchive] = _read_archive
