"""Shared by the Lightning and Transformers integrations: where a fit reports, and its resuming."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from dask_gang import _arguments
from dask_gang._errors import GangError
from dask_gang._gangs.worker.current import current_rank
from dask_gang._gangs.worker.rank import Rank
from dask_gang._hosting.processes.startup.sitecustomize import HOST
from dask_gang._storage.folder import Folder

#: The file in a checkpoint that says which of the user's fits made it, counted from 0.
_NUMBER = "dask-gang-fit"
#: For each rank or trial: the checkpoint from which it started, and how many fits it has begun.
_begun: WeakKeyDictionary[Any, tuple[Any, int]] = WeakKeyDictionary()


def find_reportee(to: Any) -> Any:
    """The rank or trial to report to: ``to``, or else the current rank. None under plain Python."""
    if to is not None and not callable(getattr(to, "report", None)):
        raise TypeError(f"to must be a rank, a trial or None, not {_arguments.shown(to)}")
    to = current_rank() if to is None else to
    if isinstance(to, Rank) and to.size > 1 and HOST not in os.environ:
        raise GangError(
            "each rank would train a model of its own. Give the gang "
            'isolation="process", or make the trainer inside "with rank.torch_group():".'
        )
    return to


class ReportedFit:
    """One fit. If a function has several fits, a checkpoint resumes only the one that made it."""

    def __init__(self, to: Any) -> None:
        self.to = to
        start, self._number = _begun.get(to) or (to.checkpoint, 0)
        _begun[to] = start, self._number + 1
        marker = start / _NUMBER if isinstance(start, Folder) else None
        is_own = marker is not None and marker.exists() and int(marker.read_text()) == self._number
        #: The checkpoint from which this fit resumes, if any.
        self.start: Folder | None = start if is_own else None

    def report(
        self, metrics: Mapping[str, Any], save: Callable[[Path], object] | None = None
    ) -> None:
        """Report the metrics, with a checkpoint if ``save`` is given, which fills a folder.

        A trial is sent only the reports that have its metric.
        """
        if not isinstance(self.to, Rank) and self.to.metric not in metrics:
            return
        if save is None:
            self.to.report(metrics)
            return
        with tempfile.TemporaryDirectory(prefix="dask-gang-") as folder:
            save(Path(folder))
            Path(folder, _NUMBER).write_text(str(self._number))
            self.to.report(metrics, checkpoint=Folder(folder))
