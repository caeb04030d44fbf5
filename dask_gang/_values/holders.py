"""Where a worker gets a piece that several need, so that it crosses to each host once."""

from __future__ import annotations

from collections.abc import Container


class Holders:
    """The workers that have one piece, or are getting it.

    A worker gets the piece from the first worker of its own host. That one gets it from the owner,
    or from the *root*: a worker to which the owner sends it. So the waits never form a cycle.
    """

    def __init__(self) -> None:
        self._root: str | None = None
        self._firsts: dict[str, str] = {}

    def source_for(
        self, address: str, host: str | None, failed: Container[str], may_cross: bool
    ) -> str | None:
        """The worker from which ``address`` gets the piece, or None if the owner has to send it.

        ``failed`` has the sources that the worker has tried in vain. ``may_cross`` says that a
        worker on another host is a better source than the owner.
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
        """Note that the worker no longer has the piece."""
        self._firsts = {host: one for host, one in self._firsts.items() if one != address}
        if self._root == address:
            self._root = None
