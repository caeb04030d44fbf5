"""`current_rank`, and how a program becomes a rank when it first calls that."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack

from dask_gang._channel.stream import Ping
from dask_gang._gangs.worker.host import RankHost
from dask_gang._gangs.worker.rank import Rank
from dask_gang._hosting.host import current_host
from dask_gang._hosting.processes import child, door
from dask_gang._hosting.processes.messages import Warned

_attaching = threading.RLock()
#: The rank of this launched program, by process id, because a fork cannot use its parent's.
_of_program: dict[int, Rank] = {}


def current_rank() -> Rank | None:
    """The `Rank` of the calling function or launched program, and None anywhere else.

    In a rank that has a process of its own, any thread gets it. One process of a program can be
    the rank: the first that asks. Those that it starts afterwards get None.
    """
    if isinstance(host := current_host.get(None), RankHost) and host.pid == os.getpid():
        return host.rank
    if (host := RankHost.of_process) is not None and host.pid == os.getpid():
        return host.rank
    with _attaching:
        if (path := os.environ.pop(door.VARIABLE, None)) is not None:
            _of_program[os.getpid()] = _attach(path)
        return _of_program.get(os.getpid())


def _attach(path: str) -> Rank:
    host = child.attach(*door.knock(path))
    assert isinstance(host, RankHost)

    def warn() -> None:
        """Send the script SIGTERM only if it has a handler. Otherwise the signal would end it."""
        if callable(signal.getsignal(signal.SIGTERM)):
            host.stream.send(Warned(host.id))
            os.kill(host.pid, signal.SIGTERM)

    host.on_preemption = warn
    host.scope.enter(host.block)
    rank, work = host.make_rank({}), ExitStack()
    work.enter_context(host.pulsing())
    atexit.register(_leave, host, work)
    return rank


def _leave(host: RankHost, work: ExitStack) -> None:
    """At exit, wait until the script's last reports and checkpoint have reached the worker."""
    if host.pid != os.getpid() or host.problem is not None:
        return

    async def ping() -> None:
        await host.stream.ask(Ping())

    try:
        with work:
            host.reports.land()
        host.reports.close()
        if host.peers.count:
            host.peers.tell_count()
        host.run_on_loop(ping)
    except Exception:  # Python would print the error, and still exit with 0.
        if host.problem is not None:  # The run has ended meanwhile, and its owner knows why.
            return
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
