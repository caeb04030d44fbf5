"""The placement manager: keeps as many gangs requested as are wanted, on the client's loop."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from distributed import Client

from dask_gang._gangs.client.gang import Gang, reserve
from dask_gang.trials._trial import Shape


class Placement:
    """``granted`` gets each gang, to `release` in the end, and ``refused`` each error."""

    def __init__(
        self,
        client: Client,
        name: str,
        granted: Callable[[Shape, Gang], None],
        refused: Callable[[Exception], None],
    ) -> None:
        self._client = client
        self._name = name
        self._granted = granted
        self._refused = refused
        #: Oldest first.
        self._requests: defaultdict[Shape, dict[Gang, asyncio.Task[None]]] = defaultdict(dict)
        self._held: Counter[Shape] = Counter()
        #: Those that the scheduler has neither granted nor queued.
        self._unanswered: dict[Gang, asyncio.Event] = {}

    def request_missing(self, wanted: Mapping[Shape, int]) -> None:
        """Have a request waiting for each gang that is wanted beyond those granted."""
        for shape, count in wanted.items():
            requests = self._requests[shape]
            while len(requests) < count:
                # The name is one per shape: a lease is not "wanted" by requests of its own name.
                gang = reserve(
                    shape.workers,
                    resources=dict(shape.resources) or None,
                    name=f"{self._name} on {shape}",
                    client=self._client,
                )
                self._unanswered[gang] = asyncio.Event()
                requests[gang] = asyncio.create_task(self._acquire(shape, gang))

    def withdraw_surplus(self, wanted: Mapping[Shape, int]) -> None:
        for shape in self._requests:
            self.withdraw(shape, keep=wanted.get(shape, 0))

    def withdraw(self, shape: Shape, keep: int = 0) -> None:
        """Withdraw the newest requests. One that is granted at that moment is given back."""
        requests = self._requests[shape]
        while len(requests) > keep:
            gang, acquiring = requests.popitem()
            acquiring.cancel()
            self._note_answer(gang)

    async def answered(self) -> None:
        """Wait until each request so far has been granted, queued or withdrawn."""
        for answer in list(self._unanswered.values()):
            await answer.wait()

    async def release(self, shape: Shape, gang: Gang, *, aborted: bool) -> None:
        """With ``aborted``, code that still runs on the gang is ended as after Ctrl-C."""
        self._held[shape] -= 1
        if (lease := gang._leave()) is not None:
            await lease.release(aborted=aborted)

    async def _acquire(self, shape: Shape, gang: Gang) -> None:
        requests = self._requests[shape]
        try:
            lease = gang._new_lease()
            # Waiting is only news while no trial of the shape can run, and then only once.
            lease.logs_wait = not self._held[shape] and gang is next(iter(requests))
            await gang._acquire(lease, on_queued=lambda: self._note_answer(gang))
        except Exception as error:
            if requests.pop(gang, None):
                self._refused(error)
        else:
            del requests[gang]
            self._held[shape] += 1
            self._granted(shape, gang)
        finally:
            self._note_answer(gang)

    def _note_answer(self, gang: Gang) -> None:
        if answer := self._unanswered.pop(gang, None):
            answer.set()
