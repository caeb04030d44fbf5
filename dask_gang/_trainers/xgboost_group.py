"""Sets XGBoost's communicator up for the ranks of a run, and takes it down again."""

from __future__ import annotations

import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import psutil

from dask_gang._trainers.torch import GroupHost

#: For how many seconds the tracker waits for all ranks to disconnect.
_PATIENCE = 60
_TRACKER = "dask-gang: XGBoost's tracker"

#: Whether the calling code is inside `xgboost_group`.
in_group: ContextVar[bool] = ContextVar("dask_gang.in_xgboost_group", default=False)


@contextmanager
def xgboost_group(link: GroupHost) -> Iterator[None]:
    from xgboost import collective
    from xgboost.core import XGBoostError
    from xgboost.tracker import RabitTracker

    tracker = None
    link.clean_up()  # An earlier block of this rank may have ended with an error.
    if link.index == 0:
        tracker = RabitTracker(len(link.members), link.worker.ip.strip("[]"), sortby="task")
        tracker.start()
    arguments = link.meet("communicator()", tracker and tracker.worker_args())[0]

    def tear_down() -> None:
        # The error names a lost peer, which the run has reported already.
        with suppress(XGBoostError):
            collective.finalize()
        if tracker is not None:
            threading.Thread(target=_see_off, args=[tracker], name=_TRACKER, daemon=True).start()

    # After an error the sockets stay open until that error has been reported.
    link.cleanups.append(tear_down)
    before = _connections()
    collective.init(**arguments, dmlc_task_id=f"{link.index:09d}")
    _reset_on_close(link, {ends: fd for ends, fd in _connections().items() if ends not in before})
    token = in_group.set(True)
    try:
        yield
    finally:
        in_group.reset(token)
    link.meet("the end of communicator()", None)
    link.cleanups.remove(tear_down)
    collective.finalize()
    if tracker is not None:
        tracker.wait_for(_PATIENCE)


def _connections() -> dict[tuple[int, int], int]:
    """The descriptor of each TCP connection of this process, by its own port and its peer's."""
    found = psutil.Process().net_connections("tcp")
    return {(one.laddr.port, one.raddr.port): one.fd for one in found if one.laddr and one.raddr}


def _reset_on_close(link: GroupHost, new: dict[tuple[int, int], int]) -> None:
    """Make XGBoost's connections end with a reset when this rank leaves or its process dies.

    After an orderly close, XGBoost's network thread wakes the reader before it has stored the
    error. A peer that goes on in between waits for ever, as about 3% did with XGBoost 3.2. A reset
    takes another path, which stores the error first.

    XGBoost does not show its sockets. They are those of the ``new`` connections whose other end is
    new at a peer too, unless they are Dask's own.
    """
    theirs = {(b, a) for ends in link.meet("communicator()", list(new)) for a, b in ends}
    dask_ports = {address.rpartition(":")[2] for address in link.members}
    for ends, fd in new.items():
        if ends in theirs and dask_ports.isdisjoint(map(str, ends)):
            with suppress(OSError), socket.socket(fileno=os.dup(fd)) as duplicate:
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _see_off(tracker: Any) -> None:
    """Keep the tracker up for ranks that stop later, which would otherwise retry it for long.

    This runs on a thread of its own, since a lost rank never disconnects.
    """
    from xgboost.core import XGBoostError

    with suppress(XGBoostError):
        tracker.wait_for(_PATIENCE)
    with suppress(XGBoostError):
        tracker.free()
