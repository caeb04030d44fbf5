"""Saves what other workers have done for a tree whose root's worker has died.

Dask runs the root again, and it spawns its children again. Each has a *path*, which stands for its
place in the tree. A worker that took the child at that path from the first run still has its
result, or is still running it: an *orphan*. The new child takes the orphan over if their calls have
the same fingerprint, because a parent that is not deterministic may make another call there.
"""

from __future__ import annotations

import asyncio
import hashlib
import pickle
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from distributed import Future

from dask_gang._errors import GangError
from dask_gang._runtime.scope import NO_BLOCK
from dask_gang._tasks.arguments import SCALARS, Shared
from dask_gang._tasks.chains import take_followers_along
from dask_gang._tasks.job import Arguments, Job
from dask_gang._tasks.messages import Remains
from dask_gang._tasks.moving import parcels
from dask_gang._tasks.moving.giver import Giver
from dask_gang._tasks.moving.link import ClaimOrphans, Link, ListOrphans, Mover, Outcomes
from dask_gang._tasks.moving.parcels import RETURNED, Outcome
from dask_gang._tasks.moving.taker import Branch, Receipt, Taker, Visitor
from dask_gang._tasks.trees import WorkerTree, finds_futures

#: A running orphan that nobody has claimed after this many seconds is cancelled.
_UNCLAIMED = 30
#: The new run waits this many seconds for the lists of orphans.
_LISTING = 10


class Salvage:
    def __init__(
        self,
        mover: Mover,
        giver: Giver,
        taker: Taker,
        names: Mapping[str, Shared],
        link_to: Callable[[str], Awaitable[Link]],
    ) -> None:
        self._mover, self._giver, self._taker = mover, giver, taker
        self._names, self._link_to = names, link_to
        self._claims: deque[tuple[Job, str, Link, bytes]] = deque()

    # For the new run

    async def prepare(self, tree: WorkerTree, remains: Remains) -> None:
        """Make ``tree`` offer each child whose path has an orphan to its holder."""

        async def ask(holder: str) -> None:
            with suppress(OSError, GangError, asyncio.TimeoutError):
                link = await self._link_to(holder)
                for path, fingerprint in await link.ask(ListOrphans(remains.id)):
                    tree.orphans[path] = partial(self._claim, remains.id, link, fingerprint)

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(ask, remains.holders)), _LISTING)

    def _claim(self, tree: str, link: Link, fingerprint: bytes, job: Job) -> None:
        self._claims.append((job, tree, link, fingerprint))
        self._mover.later(self._send_claims)

    def _send_claims(self) -> None:
        claims: defaultdict[tuple[Link, str], list[tuple[int, int]]] = defaultdict(list)
        fingerprints = _Fingerprints()
        for _ in range(len(self._claims)):
            job, tree, link, fingerprint = self._claims.popleft()
            is_same = False
            with suppress(Exception):
                finds_futures(job)
                is_same = fingerprints.of_job(job) == fingerprint or (
                    take_followers_along(job) and fingerprints.of_job(job) == fingerprint
                )
            if is_same and not link.problem:
                claims[link, tree].append((job.path, self._giver.register(link, job)))
            else:
                job.tree.start(job)
        for (link, tree), some in claims.items():
            link.send(ClaimOrphans(tree, some))
            self._giver.watch(link, [number for _, number in some])

    # For the holders

    def link_ended(
        self, link: Link, started: Sequence[Visitor], branches: Sequence[Branch]
    ) -> None:
        for job in started:
            # One that was spawned in the block of a lease would go on without that lease.
            if job.receipt and job.branch in branches and job.inherited.block == NO_BLOCK:
                job.branch.orphans.append(job)
            else:
                job.cancel()
        for branch in branches:
            if branch.receipts and branch.tree.origin.home == link.address:
                branch.rescued += link.kept.values()
                asyncio.get_running_loop().call_later(_UNCLAIMED, cancel_unclaimed, branch.orphans)

    def list_orphans(self, branch: Branch) -> list[tuple[int, bytes]]:
        """Call it on the mover's thread."""
        running = {job.receipt: job for job in branch.orphans}
        fingerprints, found = _Fingerprints(), []
        for receipt, index, call in self._calls(branch):
            if index in receipt.results or (receipt, index) in running:
                with suppress(Exception):
                    found.append((call.path, fingerprints.of_call(call.fn, call.arguments)))
                    branch.listed[call.path] = receipt, index
        return found

    def _calls(self, branch: Branch) -> Iterator[tuple[Receipt, int, parcels.Call]]:
        for receipt in branch.receipts:
            message = receipt.message
            with suppress(Exception):  # A large argument of it may have been freed long ago.
                calls = parcels.unpack_calls(message.data, len(message.numbers), self._names)
                for index, (call, _) in enumerate(calls):
                    yield receipt, index, call

    def hand_over(self, branch: Branch | None, link: Link, message: ClaimOrphans) -> None:
        """Call it on the mover's thread, so that no outcome is packed meanwhile."""
        outcomes: list[tuple[int, Outcome]] = []
        running = {job.receipt: job for job in branch.orphans} if branch else {}
        for path, number in message.claims:
            place = branch.listed.pop(path, None) if branch else None
            if (job := running.get(place)) is not None and not job.reported:
                self._taker.reattach(job, link, number)
            else:
                result = place and place[0].results.get(place[1])
                outcomes.append((number, result or RETURNED))
        link.send(Outcomes(outcomes))


def cancel_unclaimed(orphans: Sequence[Visitor]) -> None:
    for job in orphans:
        if job.link.problem:
            job.cancel()


class _Fingerprints:
    """Digests that are equal for a call and for its copy in another process, as a rule.

    Equal calls may get different digests, which only costs their work. A plain pickle would too
    often, because it also records which equal strings are the same object.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}

    def of_job(self, job: Job) -> bytes:
        return self.of_call(job.fn, parcels.arguments_of(job))

    def of_call(self, fn: object, arguments: Arguments) -> bytes:
        args, kwargs = arguments
        parts = [self.of(fn), [*map(self.of, args)], [(k, self.of(v)) for k, v in kwargs.items()]]
        return hashlib.sha256(repr(parts).encode()).digest()

    def of(self, value: object) -> object:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._known:
            digest = hashlib.sha256()
            _Describer(digest.update).dump(value)
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]


class _Describer(pickle.Pickler):
    """Writes a pickle that nobody could load, and that raises if its objects form a circle."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        super().__init__(SimpleNamespace(write=write), protocol=5)
        self.fast = True
        self._functions: dict[FunctionType, int] = {}

    def persistent_id(self, value: object) -> object:
        if isinstance(value, FunctionType):
            if value in self._functions:
                return self._functions[value]
            self._functions[value] = len(self._functions)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            # The functions of a script take their globals with them when they move.
            names = _names_in(value.__code__) if value.__module__ == "__main__" else []
            used = [(name, value.__globals__.get(name)) for name in names]
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__module__, value.__qualname__, value.__code__, cells, used, defaults
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if isinstance(value, ModuleType):
            return value.__name__
        return ("future", value.key) if isinstance(value, Future) else None


def _names_in(code: CodeType) -> list[str]:
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)]
    return [*code.co_names, *inner]
