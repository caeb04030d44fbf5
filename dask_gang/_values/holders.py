"""Where a worker gets a piece that several need, so that it crosses to each host once."""

from __future__ import annotations

from collections.abc import Container


class Holders:
    """The workers that have one piece, or are getting it.

    A worker is referred to the first of its own host, and that one at most to the *root*, to which
    the owner sends the piece itself. So no worker waits for one that waits for it.
    """

    def __init__(self) -> None:
        self._root: str | None = None
        self._firsts: dict[str, str] = {}

    def source_for(
        self, address: str, host: str | None, failed: Container[str], may_cross: bool
    ) -> str | None:
        """The worker from which this one gets the piece, or None if its owner has to send it.

        ``failed`` has those that it has tried in vain. With ``may_cross``, the way from another
        host's worker is better than that from the owner.
        """
        if host is not None:
            first = self._firsts.get(host, address)
            if first != address and first not in failed:
                return first
            self._firsts[host] = address
        if may_cross and self._root not in (None, address) and self._root not in failed:
            return self._root
        self._root = address
        return None

    def forget(self, address: str) -> None:
        """The worker no longer has the piece."""
        self._firsts = {host: one for host, one in self._firsts.items() if one != address}
        if self._root == address:
            self._root = None
