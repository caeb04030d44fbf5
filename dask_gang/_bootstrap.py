"""Sets the plugin up on a scheduler or worker, which gets this file as source text.

Nothing imports it: see `_channel.bootstrap`. The names that it takes from the installed package
(``PROTOCOL``, ``GangPlugin`` and ``start_agent``) must stay where they are in every version.
"""

from __future__ import annotations

import asyncio
import sys
from typing import Any

from distributed import Worker, WorkerPlugin

#: The key in ``worker.extensions`` of why the plugin cannot be set up. A `task` there fails with
#: it.
_UNFIT = "dask-gang unfit"


def _load(where: str, version: str, protocol: int) -> Any:
    advice = f"Install dask-gang {version} for {sys.executable} there, and start it again."
    try:
        import dask_gang
        from dask_gang import _plugin
        from dask_gang._channel.stream import PROTOCOL
    except ImportError as error:
        raise ImportError(f"dask-gang cannot be imported on {where} ({error}). {advice}") from None
    if protocol != PROTOCOL:
        raise ImportError(
            f"{where} has dask-gang {dask_gang.__version__} (protocol {PROTOCOL}), which does "
            f"not work with {version} (protocol {protocol}). {advice}"
        )
    return _plugin


def scheduler_plugin(version: str, protocol: int) -> Any:
    # As in any unpickling, the constructor is not run. `start` checks this process's settings.
    return object.__new__(_load("the scheduler", version, protocol).GangPlugin)


def worker_plugin(version: str, protocol: int) -> WorkerPlugin:
    class GangWorkerPlugin(WorkerPlugin):
        starting: Any = None

        async def setup(self, worker: Worker) -> None:
            where = f"worker {worker.address}"
            if worker.name not in (None, worker.address):
                where = f"worker {worker.name} ({worker.address})"
            try:
                start = _load(where, version, protocol).start_agent
                self.starting = asyncio.ensure_future(start(worker))
                await asyncio.wait([self.starting])
                if not self.starting.cancelled():
                    self.starting.result()
            except Exception as error:
                problem = str(error)
                if where not in problem:
                    problem = f"{where} cannot set dask-gang up: {type(error).__name__}: {error}"
                worker.extensions[_UNFIT] = problem
                worker.log_event("gang-unfit", {"problem": problem})

        async def teardown(self, worker: Worker) -> None:
            worker.extensions.pop(_UNFIT, None)
            if (starting := self.starting) is None:
                return
            # Dask may remove or replace a plugin that is still connecting.
            if starting.cancel():
                await asyncio.wait([starting])
            if not starting.cancelled() and starting.exception() is None:
                starting.result().stop()

    return GangWorkerPlugin()
