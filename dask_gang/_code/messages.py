"""What is said about snapshots."""

from __future__ import annotations

from typing import NamedTuple

from dask_gang._channel.messages import Question


class Code(NamedTuple):
    """The ``working_dir`` of a child. In a message it arrives as a plain tuple."""

    digest: str
    #: The id of the client that has it.
    client: str
    #: The children of a host that have the same one here share one unpacked copy.
    group: str


class ReadArchive(Question[bytes]):
    """A worker asks the scheduler, and that a client. The answer is empty at the end."""

    digest: str
    client: str
    offset: int
