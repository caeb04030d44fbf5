"""The arguments of `submit_gang` that concern its checkpoints, and taking up its folder."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial

from dask_gang._arguments import shown, whole_number
from dask_gang._errors import CheckpointError
from dask_gang._jobs.identity import differences
from dask_gang._reports.progress import Progress, Ranking
from dask_gang._storage.runs import Contents, RunFolder, Saved
from dask_gang._storage.store import CheckpointStore
from dask_gang._text import listing

logger = logging.getLogger("dask_gang")


def check_ranking(metric: object, mode: object, keep: object) -> Ranking:
    if metric is not None and not isinstance(metric, str):
        raise TypeError(f"metric must be a key of the reports, not {shown(metric)}")
    if not isinstance(mode, str) or mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', not {shown(mode)}")
    count = 1 if keep is None else whole_number(keep, "keep", minimum=0)
    if metric is None and keep is not None and count:
        raise ValueError("keep counts the best checkpoints, so it needs a metric")
    return Ranking(metric, mode, count)


def open_folder(
    progress: Progress, identity: Mapping[str, str], resume: bool, for_clerk: bool = False
) -> None:
    """Take the run folder over. Unless ``resume``, another run's checkpoint is an error."""
    progress.open(identity, partial(_accept, progress.store, identity, resume), for_clerk)
    if progress.latest is not None:
        progress.warn(_resuming(progress.store, progress.latest))


def check_folder(store: CheckpointStore, identity: Mapping[str, str], resume: bool) -> None:
    """Raise what `open_folder` would, on the caller of a detached job. A clerk opens it later."""
    contents = RunFolder(store, load_reports=None).check(partial(_accept, store, identity, resume))
    if contents.latest is not None:
        logger.warning("%s", _resuming(store, contents.latest))


def _accept(
    store: CheckpointStore, identity: Mapping[str, str], resume: bool, contents: Contents
) -> None:
    changes = [] if resume or not contents.latest else differences(contents.identity, identity)
    if changes:
        raise CheckpointError(
            f"{store} has the checkpoint of a different run: {listing(changes)}. "
            "To go on from it all the same, pass resume=True. To start afresh, choose another "
            "path or delete that one."
        )


def _resuming(store: CheckpointStore, latest: Saved) -> str:
    return f"Resuming from the checkpoint of report {latest.covered} in {store}"
