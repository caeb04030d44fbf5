"""A training's reports and checkpoints over all of its attempts, as its owner keeps them."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from dask_gang._errors import CheckpointError, GangError
from dask_gang._reports import sealed, values
from dask_gang._reports.callbacks import Callbacks
from dask_gang._storage import folder
from dask_gang._storage.runs import Contents, RunFolder, Saved
from dask_gang._storage.store import Blob, CheckpointStore

logger = logging.getLogger("dask_gang")

T = TypeVar("T")


@dataclass(frozen=True)
class Ranking:
    """Chooses the checkpoints to keep beside the latest. Without a metric, none is added."""

    metric: str | None = None
    mode: str = "min"
    keep: int = 0

    def cost(self, reports: list[dict[str, Any]], saved: Saved) -> float:
        """The checkpoint's metric, so that lower is better, or NaN if its report has none."""
        if self.metric is None or not 0 < saved.covered <= len(reports):
            return math.nan
        score = values.score(reports[saved.covered - 1], self.metric)
        return score if self.mode == "min" else -score

    def best(self, reports: list[dict[str, Any]], before: list[Saved], new: Saved) -> list[Saved]:
        """The checkpoints to keep of ``before`` and ``new``: best first, earliest of equals."""
        if self.metric is None:
            return before
        costs = {saved: self.cost(reports, saved) for saved in (*before, new)}
        ranked = sorted((s for s in costs if not math.isnan(costs[s])), key=costs.__getitem__)
        # Under a misspelled metric, what an earlier run has kept must not be lost.
        return [*ranked, *(saved for saved in before if saved not in ranked)][: self.keep]


@dataclass
class _Kept:
    latest: Saved | None = None
    best: list[Saved] = field(default_factory=list)

    @property
    def files(self) -> set[str]:
        return {name for saved in (self.latest, *self.best) if saved for name in saved.files}


_NO_RANKING = Ranking()


class Progress:
    """The reports, the latest checkpoint and the best ones.

    Any thread may call the methods. Unless the store is in memory, most of them block on its I/O.
    """

    def __init__(
        self,
        callbacks: Callbacks | None = None,
        store: CheckpointStore | None = None,
        ranking: Ranking = _NO_RANKING,
    ) -> None:
        self.store = store or CheckpointStore()
        self.reports: list[dict[str, Any]] = []
        self.attempt = -1
        #: Called with each line that the user should see.
        self.warn: Callable[[str], object] = partial(logger.warning, "%s")
        #: For each attempt that went on from earlier reports, how many of them there were.
        self.resumptions: list[int] = []
        #: The checkpoints now, and at the attempt's start. A `_Kept` is replaced, never changed.
        self._kept = self._at_start = _Kept()
        self._folder = None if self.store.in_memory else RunFolder(self.store)
        self._identity: Mapping[str, str] = {}
        self._ranking = ranking
        self._callbacks = callbacks
        #: ``_lock`` guards the attributes. ``_writing`` is held while the store is written.
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._closed = self._has_warned = False
        #: How many of the reports are already in the folder, and the attempt that last swept it.
        self._stored, self._swept = 0, -1

    def open(
        self,
        identity: Mapping[str, str],
        accept: Callable[[Contents], None],
        for_clerk: bool = False,
    ) -> None:
        """Take over the run folder and load its contents, unless ``accept(contents)`` raises.

        A clerk takes no lock, because a frozen worker would never release it.
        """
        if for_clerk:
            self._folder = RunFolder(self.store, sealed.load_file, locks=False)
        assert self._folder is not None
        contents, self._identity = self._folder.open(accept), identity
        self.reports, self._stored = contents.reports, len(contents.reports)
        # The latest may be among the best too. Use that copy, since only its data has been read.
        latest = contents.latest
        best = [latest if latest and s.files == latest.files else s for s in contents.best]
        if latest is not None and self._ranking.metric is not None:
            best = self._ranking.best(self.reports, [s for s in best if s is not latest], latest)
        self._kept = _Kept(latest, best)

    @property
    def latest(self) -> Saved | None:
        return self._kept.latest

    @property
    def is_sharded(self) -> bool:
        return self.latest is not None and len(self.latest.pieces) > 1

    @property
    def start(self) -> Saved | None:
        """The checkpoint that each rank of the attempt starts from, even if a newer one exists."""
        return self._at_start.latest

    @property
    def prefix(self) -> str:
        """The start of this run's checkpoint file names. `piece_name` adds the rest."""
        return "" if self._folder is None else f"checkpoints/{self._folder.epoch}"

    def load(self, *, best: bool = False, every: bool = False) -> Any:
        """A copy of the latest or the best checkpoint, or with ``every`` of each rank's piece."""
        return _load(self.store, lambda: self._kept, best, every)

    def begin(self) -> None:
        """Start an attempt, and drop the reports after the checkpoint, which it will make again."""
        with self._lock:
            self.attempt += 1
            self._at_start = self._kept
            del self.reports[0 if self.latest is None else self.latest.covered :]
            kept = len(self.reports)
            self._stored = min(self._stored, kept)
            self.resumptions = [at for at in (*self.resumptions, kept) if 0 < at <= kept]

    def add(self, reports: list[dict[str, Any]]) -> None:
        self.reports += reports
        if self._callbacks is not None:
            self._callbacks.put(reports)

    def commit(self, attempt: int, step: Saved) -> None:
        """Make a step the latest. Its pieces have data, or else the ranks have stored them."""
        with self._writing:
            self._check(attempt)
            if len(step.pieces) > 1:
                self._refuse_presumed_start(attempt)
            try:
                pieces = {rank: self._store(step, rank) for rank in sorted(step.pieces)}
                saved = replace(step, covered=min(step.covered, len(self.reports)), pieces=pieces)
                self._warn_if_unranked(saved)
                before = [one.without_data() for one in self._kept.best]
                best = self._ranking.best(self.reports, before, saved)
                self._replace(attempt, _Kept(saved, best))
            except CheckpointError as error:
                if self.latest is None:
                    raise
                *number, text = error.args
                raise CheckpointError(*number, f"{text}. The previous one is kept.") from None

    def retract(self, attempt: int) -> None:
        """Undo the attempt's commits, which had only one rank's piece of several."""
        with self._writing:
            self._refuse_presumed_start(attempt)
            self._replace(attempt, self._at_start)

    def close(self) -> None:
        """Delete leftover files, and let another run have the folder. This is idempotent."""
        with self._writing:
            if self._folder is not None and not self._closed:
                self._folder.sweep(keep=self._kept.files.__contains__)
                self._folder.close()
            self._closed, self._at_start = True, _Kept()

    async def off_loop(self, method: Callable[..., T], *args: object) -> T:
        """Call one of the methods that may wait for the store."""
        return method(*args) if self._folder is None else await asyncio.to_thread(method, *args)

    async def catch_up(self) -> None:
        if self._callbacks is not None:
            await self._callbacks.catch_up()

    def _refuse_presumed_start(self, attempt: int) -> None:
        if self.start is not None and self.start.presumed:
            self._replace(attempt, _Kept())
            raise CheckpointError(
                "the ranks have resumed from a checkpoint that only one of them had given, and now "
                "another gives its own. That checkpoint is dropped, so the next start is afresh."
            )

    def _store(self, step: Saved, rank: int) -> Blob:
        blob = step.pieces[rank]
        if blob.data is None:
            if self.store.size_of(blob.file) != blob.size:
                raise CheckpointError(
                    f"rank {rank} has written its checkpoint to {self.store}, where it cannot be "
                    "found from here. A URL must be one storage for the caller and all workers"
                )
            return blob
        if self._folder is None:
            return blob
        name = piece_name(self.prefix, self.attempt, step.covered, rank)
        return self.store.write(name, [blob.data])._replace(data=blob.data)

    def _replace(self, attempt: int, kept: _Kept) -> None:
        with self._lock:
            self._check(attempt)
            covered = 0 if kept.latest is None else kept.latest.covered
            unchanged = self._stored = min(self._stored, covered)
            reports = [] if self._folder is None else self.reports[:covered]
        contents = Contents(kept.latest, kept.best, reports, self._identity)
        obsolete = set() if self._folder is None else self._folder.commit(contents, unchanged)
        with self._lock:
            # Meanwhile the next attempt may have begun from the previous checkpoint. The folder is
            # still consistent, and the next commit replaces what this one has written.
            self._check(attempt)
            self._kept, self._stored, in_use = kept, len(reports), self._at_start.files
        self.store.delete(obsolete - in_use)
        if self._folder is not None and self._swept < attempt:
            self._swept = attempt
            self._folder.sweep(lambda name: name in in_use or self._may_be_written(name, attempt))

    def _may_be_written(self, name: str, attempt: int) -> bool:
        """Whether the file's name shows that a rank of this or a later attempt writes it."""
        number = name.removeprefix(f"{self.prefix}-").partition("-")[0]
        return name.startswith(self.prefix) and int(number) >= attempt

    def _check(self, attempt: int) -> None:
        if self._closed or attempt != self.attempt:
            raise GangError("this attempt has ended, so its checkpoint is refused")

    def _warn_if_unranked(self, saved: Saved) -> None:
        metric = self._ranking.metric
        if metric and not self._has_warned and math.isnan(self._ranking.cost(self.reports, saved)):
            self._has_warned = True
            self.warn(
                f"Rank 0's report {saved.covered} has no number for the metric {metric!r}, so its "
                "checkpoint is never the best."
            )


def load_stored(store: CheckpointStore, *, best: bool = False, every: bool = False) -> Any:
    """`Progress.load`, from a folder that another process may be writing."""

    def look() -> _Kept:
        contents = RunFolder(store, load_reports=None).read()
        return _Kept(contents.latest, list(contents.best))

    return _load(store, look, best, every)


def _load(store: CheckpointStore, look: Callable[[], _Kept], best: bool, every: bool) -> Any:
    kept = look()
    while (saved := next(iter(kept.best), None) if best else kept.latest) is not None:
        ranks = list(saved.pieces) if every or saved.is_folder else [min(saved.pieces)]
        try:
            found = {rank: pickle.loads(store.read(saved.pieces[rank])) for rank in ranks}
        except CheckpointError:
            if kept.files == (kept := look()).files:  # Otherwise a commit has just replaced them.
                raise
        else:
            return assemble(found, saved.size, every)
    return [] if every else None


def piece_name(prefix: str, attempt: int, report: int, rank: int) -> str:
    return f"{prefix}-{attempt}-report-{report}-rank-{rank}-{os.urandom(4).hex()}.pickle"


def assemble(pieces: Mapping[int, Any], size: int, every: bool) -> Any:
    """One checkpoint from the pieces that have been loaded for it, or with ``every`` their list."""
    if every:
        return list(pieces.values()) if len(pieces) == 1 else list(map(pieces.get, range(size)))
    return folder.merge(list(pieces.values())) if len(pieces) > 1 else next(iter(pieces.values()))
