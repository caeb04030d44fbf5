"""Warns a client that waits for a gang which its own code holds.

The scheduler cannot treat that as a deadlock: it sees ``with`` blocks, but not who started which
thread, and the holder may be about to end. Gangs that end by themselves, such as those of trials,
do not count.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from distributed import Client

from dask_gang._runtime.scope import Block, Scope
from dask_gang._text import quoted

logger = logging.getLogger("dask_gang")


class OwnRequest(Protocol):
    id: str
    client: Client
    block: Block
    scope: Scope | None

    @property
    def pending(self) -> bool: ...


@dataclass
class OwnGang:
    lease: OwnRequest
    name: str | None
    #: Whether a ``with`` statement holds the gang. Otherwise it came from ``acquire()``.
    in_block: bool
    #: Whether the gang is exclusive, and its owner has not yet been warned of waiting for a task
    #: that the gang keeps out.
    keeps_tasks_out: bool
    #: The last request that was warned of this gang. While it waits, later ones get no warning.
    warned: OwnRequest | None = None

    def advice(self, subject: str) -> str:
        # Python shows the same text only once. So the text for a block has no ids, and threads that
        # merely take turns with their gangs get a single warning.
        gang = "a gang" if self.name is None else f"the gang {quoted(self.name)}"
        if self.in_block:
            return (
                f"{subject} waits for {gang} that the same client holds in a 'with' block. If that "
                "block waits for it, as for a thread that it started, neither ends. To work inside "
                "the gang, enter 'with gang.use():' in the thread."
            )
        return (
            f"{subject} waits for {gang} that the same client has acquired and not released, "
            "as when a cell is run twice. To work inside that gang, enter 'with gang.use():'. To "
            "give it back, interrupt this call and call gang.release(), or "
            f"dask_gang.force_release({self.lease.id!r})."
        )

    def warn(self, subject: str) -> None:
        try:
            warnings.warn(self.advice(subject), UserWarning, stacklevel=1)
        # The user has made warnings errors, but this wait may well be harmless.
        except UserWarning:
            logger.warning("%s", self.advice(subject))


#: The gangs that users' code in this process holds, by id.
OWN_GANGS: dict[str, OwnGang] = {}


def suspects(request: OwnRequest) -> list[OwnGang]:
    """The gangs that ``request`` should be warned of, if they prove to be in its way."""
    return [
        own
        for own in list(OWN_GANGS.values())
        if own.lease.client is request.client
        # The tasks of a worker share its client, which does not mean that they wait for each other.
        and request.scope in (None, own.lease.scope)
        # Within a gang, it is usual that requests wait for each other.
        and (request.block.gang is None or request.block.gang != own.lease.block.gang)
        and not (own.warned is not None and own.warned.pending)
    ]


def warn(request: OwnRequest, in_the_way: Iterable[str]) -> None:
    holders = set(in_the_way)
    own = next((own for own in suspects(request) if own.lease.id in holders), None)
    if own is not None and request.pending:
        own.warned = request
        own.warn("This request")
