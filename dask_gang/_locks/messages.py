"""The request for a lock."""

from __future__ import annotations

from collections.abc import Sequence

from dask_gang._leases.allocator import Name
from dask_gang._leases.lease import Kind
from dask_gang._leases.messages import Acquire


class AcquireLock(Acquire):
    kind: Kind
    #: Empty for a "turn" (a lock that a trainer takes within a gang) on all the gang's members.
    names: Sequence[Name]
    count: int
    #: The ``id`` of a ``distributed.MultiLock``, by which anybody may release it.
    stock_id: str | None = None
