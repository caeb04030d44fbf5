"""The folder of a run, which docs/training.md describes: its checkpoint and the reports before it.

The journal is a small file that each commit replaces, as its last step. It names the checkpoint,
and says how much of the file of reports counts. So a crash at any point leaves one whole commit.
"""

from __future__ import annotations

import io
import os
import pickle
import zlib
from pathlib import Path
from typing import Any

import cloudpickle
import locket
import msgspec

from dask_gang._errors import CheckpointError
from dask_gang._storage.checkpoints import NAME, Checkpoint, Checkpoints
from dask_gang._storage.files import write_atomically

FORMAT = "dask-gang-run"
#: Raise it with any change that an older release would misread, and go on reading the old ones.
VERSION = 1


class _Header(msgspec.Struct):
    format: str
    version: int


class _Commit(_Header):
    file: str = ""
    checksum: int = 0
    reports_bytes: int = 0
    reports_checksum: int = 0


class RunFolder:
    """It is locked from its making until `close`. Call `read` first, and one method at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be the path of a folder, not {path!r}")
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError(f"path must be the path of a folder on this machine, not {path!r}")
        self.path = Path(path).expanduser().resolve()
        self._journal = self.path / "run.json"
        self._reports = self.path / "reports.pickle"
        self._checkpoints = Checkpoints(self._journal, "attempt")
        self._last = _Commit(FORMAT, VERSION)
        if self.path.is_file():
            raise CheckpointError(f"path must be a folder, and {self.path} is a file")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = locket.lock_file(str(self.path / "lock"), timeout=0, retry_period=0)
            self._lock.acquire()
        except locket.LockError:
            raise CheckpointError(
                f"another run is using {self.path}. Wait until it ends, or choose another path."
            ) from None
        except OSError as error:
            raise CheckpointError(error.errno, f"cannot use {self.path}: {error}") from error

    def read(self) -> tuple[bytes | None, list[dict[str, Any]]]:
        """The pickle of the checkpoint, if there is one, and the reports. It changes nothing."""
        if not self._journal.exists():
            if self._reports.exists() and self._reports.stat().st_size:
                raise self._refusal(f"it has {self._reports.name}, but no {self._journal.name}")
            return None, []
        try:
            last = self._last = self._read_journal()
            if not last.file:
                return None, []
            return self._checkpoints.read_file(self._checkpoint), self._read_reports()
        except Exception as error:
            raise self._refusal(str(error)) from error

    def commit(
        self, attempt: int, data: bytes | memoryview, kept: int, reports: list[dict[str, Any]]
    ) -> None:
        """Replace the checkpoint, and all but the first ``kept`` reports, or change nothing."""
        entry, last = cloudpickle.dumps((kept, reports)), self._last
        try:
            if not self._journal.exists():  # Reports without a journal are not ours to overwrite.
                write_atomically(self._journal, msgspec.json.encode(last))
            new = self._checkpoints.write_file(attempt, kept + len(reports), data)
            with open(self._reports, "ab") as file:
                file.truncate(last.reports_bytes)
                file.write(entry)
                file.flush()
                os.fsync(file.fileno())
            end = last.reports_bytes + len(entry), zlib.crc32(entry, last.reports_checksum)
            commit = _Commit(FORMAT, VERSION, new.file, new.checksum, *end)
            write_atomically(self._journal, msgspec.json.encode(commit))
            self._last = commit
        except OSError as error:
            text = f"cannot write a checkpoint to {self.path}: {error.strerror or error}"
            text += ". The previous one is kept." if last.file else ""
            raise CheckpointError(error.errno, text) from error
        finally:
            self._checkpoints.keep_only([self._checkpoint])

    def close(self) -> None:
        self._lock.release()

    @property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(0, file=self._last.file, checksum=self._last.checksum)

    def _read_journal(self) -> _Commit:
        data = self._journal.read_bytes()
        try:
            header = msgspec.json.decode(data, type=_Header)
            if header.format == FORMAT and header.version > VERSION:
                raise ValueError(
                    f"it has format version {header.version}, from a newer dask-gang. "
                    f"This one reads up to version {VERSION}: upgrade it"
                )
            commit = msgspec.json.decode(data, type=_Commit)
        except msgspec.DecodeError as error:
            raise ValueError(f"{self._journal.name} is damaged: {error}") from error
        if commit.format != FORMAT or (commit.file and not NAME.fullmatch(commit.file)):
            raise ValueError(f"{self._journal.name} is not the journal of a run")
        return commit

    def _read_reports(self) -> list[dict[str, Any]]:
        data = self._reports.read_bytes()[: self._last.reports_bytes]
        if zlib.crc32(data) != self._last.reports_checksum:
            raise ValueError(f"{self._reports.name} is damaged")
        file = io.BytesIO(data)
        reports: list[dict[str, Any]] = []
        while file.tell() < len(data):
            kept, new = pickle.load(file)
            reports[kept:] = new
        return reports

    def _refusal(self, why: str) -> CheckpointError:
        return CheckpointError(f"cannot resume from {self.path}: {why}. It was left as it is.")
