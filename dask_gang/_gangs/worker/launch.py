"""The function that the ranks of ``gang.launch`` run."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Sequence

from distributed import get_worker
from distributed.comm import get_address_host

from dask_gang._gangs.worker.rank import Rank
from dask_gang._hosting.processes import program


def launch(rank: Rank, command: Sequence[str], cwd: str, strict: bool, own_python: bool) -> None:
    """Unless ``strict``, a worker that has no ``cwd`` stays in its own directory."""
    if strict or os.path.isdir(cwd):
        os.chdir(cwd)
        os.environ["PWD"] = os.getcwd()
    if own_python and command[0] in ("python", "python3"):
        command = [sys.executable, *command[1:]]
    hosts = [get_address_host(address).strip("[]") for address in rank._link.members]
    # They meet at the scheduler, because a program could not tell it that it has left a collective.
    chosen = (_reserve_port(), os.urandom(8).hex()) if rank.index == 0 else None
    port, run = rank._link.meet("launch()", chosen)[0]
    groups = list(dict.fromkeys(hosts))
    variables = {
        "RANK": rank.index,
        "LOCAL_RANK": rank.local_index,
        "WORLD_SIZE": rank.size,
        "LOCAL_WORLD_SIZE": hosts.count(hosts[rank.index]),
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": port,
        "GROUP_RANK": groups.index(hosts[rank.index]),
        "GROUP_WORLD_SIZE": len(groups),
        "ROLE_RANK": rank.index,
        "ROLE_WORLD_SIZE": rank.size,
        "TORCHELASTIC_RUN_ID": run,
        "TORCHELASTIC_RESTART_COUNT": rank.attempt,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    program.become(command, {name: str(value) for name, value in variables.items()})


def _reserve_port() -> int:
    """A free port. A script may take many seconds to get as far as binding it.

    Linux lets it do so while a socket that does not listen has the port, and until then gives the
    port to nobody else. The program inherits that socket.
    """
    with socket.socket(socket.AF_INET6 if ":" in get_worker().ip else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((get_worker().ip.strip("[]"), 0))
        port: int = holder.getsockname()[1]
        if sys.platform == "linux":
            os.set_inheritable(holder.detach(), True)
        return port
