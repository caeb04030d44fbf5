"""The functions that a driver's only rank runs, in its child process.

The scheduler's folder has pickled calls of these functions, so their names and parameters stay.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.config
from distributed import Client, get_worker

from dask_gang._errors import GangError
from dask_gang._gangs.worker.launch import launch

_TLS = "DASK_DISTRIBUTED__COMM__TLS__"


def drive(
    rank: object, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    def call() -> Any:
        # The client stays open after ``fn`` returns, since threads and atexit functions may use it.
        _clients.append(Client())
        result = fn(*args, **kwargs)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    os.environ.update(variables := _way_to_the_cluster())
    dask.config.update(dask.config.config, dask.config.collect_env(variables))
    # An empty context hides the worker and the gang, so that ``fn`` runs as on the user's machine.
    return contextvars.Context().run(call)


_clients: list[Client] = []


def drive_program(
    rank: Any, command: Sequence[str], cwd: str, strict: bool, own_python: bool
) -> None:
    os.environ.update(_way_to_the_cluster(), PWD=os.getcwd(), _DASK_GANG_DRIVER="1")
    launch(rank, command, cwd, strict, own_python)


def _way_to_the_cluster() -> dict[str, str]:
    """The variables with which a plain ``Client()`` reaches the scheduler as its worker does."""
    worker = get_worker()
    address = worker.scheduler.address
    security: Any = worker.security  # Its attributes are made at run time.
    if address.startswith("inproc://"):
        raise GangError(
            f"a driver cannot reach the scheduler at {address}, which listens only within its own "
            'process. Start the cluster with protocol="tcp://", or processes=True.'
        )
    tls = {
        f"{_TLS}CA_FILE": security.tls_ca_file,
        f"{_TLS}CLIENT__CERT": security.tls_client_cert or security.tls_worker_cert,
        f"{_TLS}CLIENT__KEY": security.tls_client_key or security.tls_worker_key,
    }
    return {"DASK_SCHEDULER_ADDRESS": address, **{name: v for name, v in tls.items() if v}}
