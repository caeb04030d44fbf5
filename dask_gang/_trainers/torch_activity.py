"""Counts a rank's collectives in ``torch.distributed``, which do not pass through dask-gang."""

from __future__ import annotations

import sys


def count_collectives() -> int:
    """How many collectives this process has begun in its default group, or 0 without a group."""
    try:
        # Torch has no public count. The group is not kept, since that would keep its sockets open.
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    except (KeyError, AttributeError, RuntimeError):
        return 0
