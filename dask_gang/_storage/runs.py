"""The folder of a run: its checkpoints and their reports.

An object store has no rename, append or lock. So no file is changed, and a commit ends by writing
a new *manifest* that names all the files which count. A crash at any point leaves one whole commit.

Each run that opens the folder takes the next *epoch*, with which all its files' names begin. The
last manifest by name is the folder's state, so what an earlier run still writes does no harm. That
run looks for later epochs before it deletes anything, and gives up when it sees one.

This is format version 2, of which ``tests/samples/run-v2`` is a sample:

- ``run.json`` has the ``format``, which is "dask-gang-run", and the ``version``.
- ``commits/*.json`` are the manifests.
- ``commits/*.claim`` tells earlier runs to stop, where there are no locks.
- ``checkpoints/`` has one pickle for each rank that gave something at a step.
- ``reports/`` has pickled lists of reports.
- ``lock`` is locked by the run that uses the folder. The lock ends with its process.

A manifest has the run's ``identity``, with text only as hashes; the ``latest`` step and the
``best`` ones; and the files of ``reports``, in order. A step has the number of reports ``covered``,
the gang's ``size``, its ``pieces`` by rank, and whether it is a ``folder`` or ``presumed`` whole.
Each ``file`` has its ``size`` and a CRC-32 as ``checksum``.

Version 1 (``tests/samples/run-v1``) opens, and becomes version 2 at its next commit. Its
``run.json`` names one ``file`` in ``checkpoints/`` with its ``checksum``. The first
``reports_bytes`` of ``reports.pickle``, with the CRC-32 ``reports_checksum``, are pickles of
``(kept, reports)``, each of which replaces all but the first ``kept`` reports. It has no identity,
so any run may go on from it.
"""

from __future__ import annotations

import io
import os
import pickle
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import msgspec

from dask_gang._errors import CheckpointError
from dask_gang._storage.files import FolderLock
from dask_gang._storage.store import Blob, CheckpointStore

FORMAT = "dask-gang-run"
#: Raise the version with any change that an older release would misread, and keep reading old ones.
VERSION = 2

_HEADER, _COMMITS, _FOLDERS = "run.json", "commits", ("checkpoints", "reports")
_OURS = re.compile(r"\w+/(\d{8}-[0-9a-f]{8})-[\w-]+\.(claim|json|pickle)(\.partial)?")
#: The files of version 1, which go once a manifest no longer names them.
_OLD = re.compile(r"checkpoints/attempt-\d+-step-\d+-[0-9a-f]{8}\.pickle(\.partial)?")
_OLD_REPORTS = "reports.pickle"


@dataclass(frozen=True, eq=False)
class Saved:
    """The checkpoint of one step, whole."""

    #: How many of rank 0's reports the checkpoint covers, and how many ranks there were.
    covered: int
    size: int
    #: What each rank gave, of those that gave something.
    pieces: Mapping[int, Blob]
    #: Whether the pieces are `Folder`s, which are merged into one when they are loaded.
    is_folder: bool = False
    #: Whether it is only presumed that the other ranks had nothing to give.
    presumed: bool = False

    @property
    def files(self) -> list[str]:
        return [blob.file for blob in self.pieces.values()]

    def without_data(self) -> Saved:
        """A copy without the bytes of those pieces that are also in a file."""
        pieces = {r: b._replace(data=None) if b.file else b for r, b in self.pieces.items()}
        return replace(self, pieces=pieces)


@dataclass
class Contents:
    latest: Saved | None = None
    best: Sequence[Saved] = ()
    reports: list[dict[str, Any]] = field(default_factory=list)
    #: The facts of `_jobs.identity` about the run that wrote the folder. Version 1 has none.
    identity: Mapping[str, str] = field(default_factory=dict)


class _Header(msgspec.Struct):
    format: str
    version: int


class _Version1(_Header):
    file: str = ""
    checksum: int = 0
    reports_bytes: int = 0
    reports_checksum: int = 0


class _File(msgspec.Struct):
    file: str
    size: int
    checksum: int

    @property
    def blob(self) -> Blob:
        if not (_OURS.fullmatch(self.file) or _OLD.fullmatch(self.file)):
            raise ValueError(f"{self.file!r} is not a file of a run")
        return Blob(self.file, self.size, self.checksum)


class _Step(msgspec.Struct):
    covered: int
    size: int
    pieces: dict[int, _File]
    folder: bool
    presumed: bool

    @classmethod
    def of(cls, saved: Saved) -> _Step:
        pieces = {rank: _File(*blob[:3]) for rank, blob in saved.pieces.items()}
        return cls(saved.covered, saved.size, pieces, saved.is_folder, saved.presumed)

    @property
    def saved(self) -> Saved:
        pieces = {rank: piece.blob for rank, piece in self.pieces.items()}
        return Saved(self.covered, self.size, pieces, self.folder, self.presumed)


class _Reports(_File):
    count: int


class _Manifest(msgspec.Struct):
    identity: dict[str, str]
    latest: _Step | None
    best: list[_Step]
    reports: list[_Reports]


class RunFolder:
    """Reads and commits the folder of a run. Call `open` first. It is not thread-safe."""

    def __init__(
        self,
        store: CheckpointStore,
        load_reports: Callable[[bytes | memoryview], Any] | None = pickle.loads,
        locks: bool = True,
    ) -> None:
        """With ``load_reports=None`` the reports are not read, and the folder cannot be written."""
        self.store = store
        self._load_reports, self._locks = load_reports, locks
        #: The prefix of the names of this run's files, which `open` chooses.
        self.epoch = ""
        self._lock: FolderLock | None = None
        self._commits = 0
        self._has_header = self._has_committed = False
        #: The files that the latest manifest names, or may name if its write has raised.
        self._reports: list[_Reports] = []
        self._files: set[str] = set()

    def open(self, accept: Callable[[Contents], None]) -> Contents:
        """Take the folder over. If reading it or ``accept`` raises, it is left as it is."""
        try:
            self._take_lock()
            accept(contents := self.read())
            before = [name for one in (_COMMITS, *_FOLDERS) for name in self.store.names(one)]
            number = max((int(_epoch_of(name)[:8]) for name in self._ours(before)), default=0)
            self.epoch = f"{number + 1:08}-{os.urandom(4).hex()}"
            if self._lock is None:  # An earlier run may still be at work.
                self.store.write(f"{_COMMITS}/{self.epoch}-0.claim", [b""])
                accept(contents := self.read())
        except BaseException:
            self.close()
            raise
        return contents

    def check(self, accept: Callable[[Contents], None]) -> Contents:
        """Raise what `open` would, but leave the folder to whoever is writing it."""
        try:
            self._take_lock()
            accept(contents := self.read())
            return contents
        finally:
            self.close()

    def commit(self, contents: Contents, unchanged: int) -> set[str]:
        """Make ``contents`` the folder's state. Its pieces must have been written.

        The folder has the first ``unchanged`` reports already. Return the files that only earlier
        states named. After an error, the state is either the old one or the new one.
        """
        store, self._commits = self.store, self._commits + 1
        prefix = f"{self.epoch}-{self._commits:012}"
        reports = self._write_reports(f"reports/{prefix}.pickle", contents.reports, unchanged)
        latest = None if contents.latest is None else _Step.of(contents.latest)
        best = list(map(_Step.of, contents.best))
        manifest = msgspec.json.encode(_Manifest(dict(contents.identity), latest, best, reports))
        files = _files_of(contents, reports)
        self._files |= files  # The manifest may arrive although its write raises.
        store.write(name := f"{_COMMITS}/{prefix}.json", [manifest])
        if not self._has_header:  # Until now, a folder of version 1 has kept its own state.
            store.write(_HEADER, [msgspec.json.encode(_Header(FORMAT, VERSION))])
            self._has_header = True
        store.delete([other for other in self._check_not_replaced() if other != name])
        obsolete, self._files = self._files - files, files
        self._reports, self._has_committed = reports, True
        return obsolete

    def sweep(self, keep: Callable[[str], bool]) -> None:
        """Delete what crashes and ended attempts have left, as far as that can be done now."""
        with suppress(CheckpointError):
            self._check_not_replaced()
            # Until this run has committed, an earlier run may still write the latest manifest.
            if self._has_committed and self.store.size_of(_OLD_REPORTS) is not None:
                self.store.delete([_OLD_REPORTS])
            for name in [name for folder in _FOLDERS for name in self.store.names(folder)]:
                epoch = "0" if _OLD.fullmatch(name) else _epoch_of(name)
                is_over = epoch == self.epoch or (self._has_committed and "" < epoch < self.epoch)
                if is_over and name not in self._files and not keep(name):
                    self.store.delete([name])

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _take_lock(self) -> None:
        """Lock a local folder, so that a second run is refused at once and the first goes on."""
        if (folder := self.store.folder) is None or not self._locks:
            return
        if folder.is_file():
            raise CheckpointError(f"path must be a folder, and {self.store} is a file")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(folder)
        except BlockingIOError:
            raise CheckpointError(
                f"another run is using {self.store}. Wait until it ends, or choose another path."
            ) from None
        except OSError as error:
            raise CheckpointError(error.errno, f"cannot use {self.store}: {error}") from error

    def _check_not_replaced(self) -> list[str]:
        """Raise if a later run has opened the folder. Return the manifests' and claims' names."""
        names = self._ours(self.store.names(_COMMITS))
        if any(_epoch_of(name) > self.epoch for name in names):
            raise CheckpointError(f"another run has taken {self.store} over, so this one must stop")
        return names

    @staticmethod
    def _ours(names: Iterable[str]) -> list[str]:
        return list(filter(_OURS.fullmatch, names))

    def _write_reports(
        self, name: str, reports: Sequence[dict[str, Any]], unchanged: int
    ) -> list[_Reports]:
        """Write the new reports to a file, and return the files that now hold all reports.

        The new file absorbs the last ones unless they are longer, which keeps the files few.
        """
        files, start = list(self._reports), sum(file.count for file in self._reports)
        if start == unchanged == len(reports):
            return files
        while files and (start > unchanged or files[-1].count <= len(reports) - start):
            start -= files.pop().count
        if start < len(reports):
            blob = self.store.write(name, [cloudpickle.dumps(list(reports[start:]))])
            files.append(_Reports(*blob[:3], len(reports) - start))
        return files

    def read(self) -> Contents:
        try:
            return self._read_any_version()
        except Exception as error:
            why = error.args[-1] if isinstance(error, CheckpointError) else str(error)
            raise CheckpointError(
                f"cannot resume from {self.store}: {why}. It was left as it is."
            ) from None

    def _read_any_version(self) -> Contents:
        if (data := self.store.read_file(_HEADER)) is not None:
            header = _decode(data, _Header, _HEADER)
            if header.format != FORMAT:
                raise ValueError(f"{_HEADER} is not the journal of a run")
            if header.version > VERSION:
                raise ValueError(
                    f"it has format version {header.version}, from a newer dask-gang. "
                    f"This one reads up to version {VERSION}: upgrade it"
                )
            if header.version == 1:
                return self._read_version_1(_decode(data, _Version1, _HEADER))
        elif self.store.size_of(_OLD_REPORTS):
            raise ValueError(f"it has {_OLD_REPORTS}, but no {_HEADER}")
        self._has_header = data is not None
        while name := self._last_manifest():
            try:
                return self._read_manifest(name)
            except CheckpointError:
                if name == self._last_manifest():  # Otherwise another run has just replaced it.
                    raise
        if self._has_header:
            raise ValueError(f"the manifest in {_COMMITS}/ is missing")
        return Contents()

    def _last_manifest(self) -> str:
        names = self._ours(self.store.names(_COMMITS))
        return max((name for name in names if name.endswith(".json")), default="")

    def _read_manifest(self, name: str) -> Contents:
        if (data := self.store.read_file(name)) is None:
            raise CheckpointError(f"{name} is missing")
        manifest = _decode(data, _Manifest, name)
        contents = Contents(None, [step.saved for step in manifest.best], [], manifest.identity)
        if self._load_reports is not None:
            for file in manifest.reports:
                contents.reports += self._load_reports(self.store.read(file.blob))
        contents.latest = manifest.latest and self._checked(manifest.latest.saved)
        self._reports, self._files = manifest.reports, _files_of(contents, manifest.reports)
        return contents

    def _checked(self, saved: Saved) -> Saved:
        """Check the pieces' files, and read them unless the ranks can reach the store."""
        pieces = dict(saved.pieces)
        for rank, blob in pieces.items():
            if not self.store.is_shared:
                pieces[rank] = blob._replace(data=self.store.read(blob))
            elif (size := self.store.size_of(blob.file)) != blob.size:
                raise CheckpointError(f"{blob.file} is {'missing' if size is None else 'damaged'}")
        return replace(saved, pieces=pieces)

    def _read_version_1(self, last: _Version1) -> Contents:
        if not last.file:
            return Contents()
        if not _OLD.fullmatch(name := f"checkpoints/{last.file}"):
            raise ValueError(f"{_HEADER} is not the journal of a run")
        data = (self.store.read_file(_OLD_REPORTS) or b"")[: last.reports_bytes]
        if zlib.crc32(data) != last.reports_checksum:
            raise ValueError(f"{_OLD_REPORTS} is damaged")
        contents, file = Contents(), io.BytesIO(data)
        while file.tell() < len(data):
            kept, new = pickle.load(file)
            contents.reports[kept:] = new
        blob = Blob(name, self.store.size_of(name) or 0, last.checksum)
        contents.latest = self._checked(Saved(len(contents.reports), 1, {0: blob}))
        self._files = {name}
        return contents


def _decode(data: bytes, kind: Any, name: str) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{name} is damaged: {error}") from error


def _epoch_of(name: str) -> str:
    """The epoch in a file's name, or "" for a file that no run has written."""
    return found[1] if (found := _OURS.fullmatch(name)) else ""


def _files_of(contents: Contents, reports: Iterable[_Reports]) -> set[str]:
    steps = filter(None, [contents.latest, *contents.best])
    return {name for saved in steps for name in saved.files} | {file.file for file in reports}
