"""Runs as source text on a scheduler or worker; nothing imports it. See `_channel.bootstrap`.

The three names that it takes from the installed package must stay where they are in every version.
"""

from __future__ import annotations

import sys
from typing import Any

from distributed import Worker, WorkerPlugin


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
    return _load("the scheduler", version, protocol).GangPlugin()


def worker_plugin(version: str, protocol: int) -> WorkerPlugin:
    class GangWorkerPlugin(WorkerPlugin):
        agent: Any = None

        async def setup(self, worker: Worker) -> None:
            try:
                plugin = _load(f"worker {worker.address}", version, protocol)
            except ImportError as error:
                worker.log_event("gang-unfit", {"problem": str(error)})
            else:
                self.agent = await plugin.start_agent(worker)

        def teardown(self, worker: Worker) -> None:
            if self.agent is not None:
                self.agent.stop()

    return GangWorkerPlugin()
