"""The messages about snapshots of ``working_dir``."""

from __future__ import annotations

from typing import NamedTuple

from dask_gang._channel.messages import Question


class Code(NamedTuple):
    """The ``working_dir`` of a child. In a message it arrives as a plain tuple."""

    digest: str
    #: The id of the client that has the snapshot.
    client: str
    #: Children on one host that have the same group share one unpacked copy.
    group: str


class ReadArchive(Question[bytes]):
    """Asks for a chunk: a worker asks the scheduler, which asks the client. The last is empty."""

    digest: str
    client: str
    offset: int
