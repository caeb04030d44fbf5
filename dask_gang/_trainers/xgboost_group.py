"""Sets XGBoost's communicator up for the ranks of a run, and takes it down again."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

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
    collective.init(**arguments, dmlc_task_id=f"{link.index:09d}")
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


def _see_off(tracker: Any) -> None:
    """Keep the tracker up for ranks that stop later, which would otherwise retry it for long.

    This runs on a thread of its own, since a lost rank never disconnects.
    """
    from xgboost.core import XGBoostError

    with suppress(XGBoostError):
        tracker.wait_for(_PATIENCE)
    with suppress(XGBoostError):
        tracker.free()
