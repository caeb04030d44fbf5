"""The append-only file of records, and the lock that keeps it to one runner.

The journal is a sequence of msgpack objects. In every version, the first is the map
``{"format": "dask-gang-trials", "version": <integer>}``. Each of the others is an array of four
(the byte ``94``): the record's length in bytes, the CRC-32 of those four bytes, the CRC-32 of the
record, and the record, which is a map. Each integer is the byte ``ce`` and four more, big-endian.
So any msgpack library can read it:

    with open("experiment/journal.msgpack", "rb") as file:
        header, *frames = msgpack.Unpacker(file, strict_map_key=False)
    records = [frame[3] for frame in frames]

Opening an earlier version changes nothing. Before the first new record, the file is replaced in one
step by a copy whose header says version 3. From then on, older releases refuse it.
"""

from __future__ import annotations

import io
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

from dask_gang._errors import GangError
from dask_gang._storage.checkpoints import FOLDER
from dask_gang._storage.files import FolderLock, sync, write_atomically
from dask_gang.trials._storage import values

FORMAT = "dask-gang-trials"
#: Raise it with any change that an older release would misread, and go on reading the old ones.
VERSION = 3
FILE = "journal.msgpack"
_HEADER: bytes = msgpack.packb({"format": FORMAT, "version": VERSION})

# This is the msgpack for the start of [length, checksum of the length, checksum of the body, body].
_PREFIX = struct.Struct(">BBIBIBI")
_ARRAY_OF_4, _UINT32 = 0x94, 0xCE
#: A file counts as unchanged if its size and this many of its last bytes are the same.
_TAIL = 4096


class JournalError(GangError):
    """The journal cannot be used. Nothing was overwritten."""


class ExperimentExistsError(JournalError, FileExistsError):
    """The folder holds an experiment already."""


class NoExperimentError(JournalError, FileNotFoundError):
    """The folder holds no experiment."""


def _prefix(length: int, checksum: int) -> bytes:
    # The length has a checksum of its own: damage to it would pass for a torn last record.
    guard = zlib.crc32(length.to_bytes(4, "big"))
    return _PREFIX.pack(_ARRAY_OF_4, _UINT32, length, _UINT32, guard, _UINT32, checksum)


def frame(record: Mapping[str, object]) -> bytes:
    body = values.pack(record)
    return _prefix(len(body), zlib.crc32(body)) + body


class Journal:
    """The journal of one experiment. Any thread may call its methods.

    Call `create` or `read` first. After `release`, writing takes the lock again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = self.folder / FILE
        self._guard = threading.RLock()
        #: The lock on the folder, while it is held. Each `hold` after a `release` makes a new
        #: object, by which callers can tell that the lock was released in between.
        self.lock: FolderLock | None = None
        self._abandoned = False
        self._file: io.FileIO | None = None
        #: The length of the header, for as long as that names an older version.
        self._old_header: int | None = None
        #: Where a torn last record starts, until it is cut off.
        self._torn_at: int | None = None
        #: The size and the last bytes of the file, as we have read or written it.
        self._expected: tuple[int, bytes] | None = None

    def create(self, first: Mapping[str, object]) -> None:
        data = _HEADER + frame(first)
        self.refuse_existing()
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.hold()
            self.refuse_existing()
            write_atomically(self.path, data)
            self._expected = len(data), data[-_TAIL:]
        except BaseException:
            self.release()
            raise

    def read(self) -> Iterator[tuple[int, Any, list[values.Unloadable]]]:
        """Yield each whole record's offset, value and `Unloadable` parts. Nothing is written."""
        if not self.path.is_file():
            raise NoExperimentError(f"{self.folder} holds no experiment: it has no {FILE}")
        with suppress(OSError):  # The folder is read-only, which need only stop a later write.
            self.hold()
        data = self.path.read_bytes()
        self._expected = len(data), data[-_TAIL:]
        offset = self._read_header(data)
        while offset < len(data):
            body = self._body_at(data, offset)
            if body is None:
                self._torn_at = offset
                return
            unloadable: list[values.Unloadable] = []
            try:
                record = values.unpack(body, unloadable)
            except Exception as error:
                raise self.damaged(offset, "the record cannot be decoded") from error
            yield offset, record, unloadable
            offset += _PREFIX.size + len(body)

    def append(self, record: Mapping[str, object]) -> None:
        """Add a record. It survives a crash of this process, and after `files.sync` a power cut."""
        data = frame(record)
        with self._guard:
            self.hold()
            self.check()
            if self._old_header is not None:
                self._upgrade(self._old_header)
            if self._file is None:
                self._file = io.FileIO(os.open(self.path, os.O_WRONLY | os.O_APPEND), "a")
            try:
                self._write(self._file, data)
            except BaseException:
                self._expected = self._state()
                raise

    def check(self) -> None:
        """Raise if we hold the lock, and the file at the path is not as we left it."""
        with self._guard:
            if self.lock is None or self._expected is None or self._is_open_and_in_place():
                return
            self._close()  # An equal copy will do, once it is opened in place of the old file.
            if self._state() != self._expected:
                raise self._out_of_date("another program")

    def hold(self) -> None:
        """Take the lock, unless we have it."""
        with self._guard:
            if self.lock is not None:
                return
            if self._abandoned:
                raise JournalError(f"the runner of the experiment at {self.folder} is gone")
            if self._expected is not None and not self.path.exists():
                raise self._out_of_date("another program")
            try:
                lock = FolderLock(self.folder)
            except BlockingIOError:
                raise JournalError(
                    f"another runner is using the experiment at {self.folder}. "
                    "Wait for its run() to end, or call its close()."
                ) from None
            if self._expected is not None and self._expected != self._state():
                lock.release()
                raise self._out_of_date("another runner")
            self.lock = lock

    def release(self) -> None:
        """Let another runner have the experiment."""
        with self._guard:
            self._close()
            if self.lock is not None:
                lock, self.lock = self.lock, None
                lock.release()

    def abandon(self) -> None:
        """Release the lock, and never take it again."""
        self._abandoned = True
        self.release()

    def damaged(self, offset: int, why: str) -> JournalError:
        return JournalError(
            f"{self.path} is damaged at byte {offset}: {why}. It was left as it is."
        )

    def _out_of_date(self, who: str) -> JournalError:
        if not self.path.exists():
            return JournalError(
                f"the journal {self.path} was deleted or moved, so no more can be recorded. "
                "The results so far are still in runner.trials."
            )
        return JournalError(
            f"{who} has changed or replaced the journal {self.path}, so this runner "
            "is out of date. Get a new one from TrialRunner.restore."
        )

    def _upgrade(self, header: int) -> None:
        """Replace the file by a copy that has the present version in its header.

        The records of older versions are valid as they are. The new header keeps an older release
        from reading the new records, some of which it would misread.
        """
        data = _HEADER + self.path.read_bytes()[header : self._torn_at]
        write_atomically(self.path, data)
        self._old_header, self._torn_at, self._expected = None, None, (len(data), data[-_TAIL:])

    def _write(self, file: io.FileIO, data: bytes) -> None:
        if self._torn_at is not None:
            file.truncate(self._torn_at)
            self._expected = self._state()
        assert self._expected is not None
        size, tail = self._expected
        self._torn_at, rest = size, memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
        self._torn_at, self._expected = None, (size + len(data), (tail + data[-_TAIL:])[-_TAIL:])

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
            with suppress(OSError):
                sync(self.path)

    def _is_open_and_in_place(self) -> bool:
        if self._file is None or self._expected is None:
            return False
        try:
            named, ours = os.stat(self.path), os.fstat(self._file.fileno())
        except OSError:
            return False
        return os.path.samestat(named, ours) and named.st_size == self._expected[0]

    def _state(self) -> tuple[int, bytes]:
        try:
            with open(self.path, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _TAIL))
                return size, file.read()
        except OSError:
            return 0, b""

    def refuse_existing(self) -> None:
        if self.path.exists():
            raise ExperimentExistsError(
                f"an experiment already exists at {self.folder}. Continue it with "
                f"TrialRunner.restore({str(self.folder)!r}, ...), or choose another path."
            )
        if self.folder.exists() and not self.folder.is_dir():
            raise ExperimentExistsError(f"path must be a folder, and {self.folder} is a file")
        if any((self.folder / FOLDER).glob("*")):
            raise ExperimentExistsError(
                f"{self.folder / FOLDER} already exists and holds files. Choose another path."
            )

    def _read_header(self, data: bytes) -> int:
        unpacker = msgpack.Unpacker(io.BytesIO(data))
        try:
            header = unpacker.unpack()
            name, version = header["format"], header["version"]
        except Exception:
            name = version = None
        if name != FORMAT or type(version) is not int or version < 1:
            raise self.damaged(0, "it does not start as a journal of trials does")
        if version > VERSION:
            raise JournalError(
                f"{self.path} has format version {version}, from a newer dask-gang. This one "
                f"reads up to version {VERSION}: upgrade it. The file was left as it is."
            )
        self._old_header = unpacker.tell() if version < VERSION else None
        return int(unpacker.tell())

    def _body_at(self, data: bytes, offset: int) -> bytes | None:
        """The checked body of a record, or None if the file ends within the record."""
        start = offset + _PREFIX.size
        if start > len(data):
            return None
        _, _, length, _, _, _, checksum = _PREFIX.unpack_from(data, offset)
        if data[offset:start] != _prefix(length, checksum):
            if not data[offset:].strip(b"\0"):
                return None  # A power cut can leave a file longer than what reached it.
            raise self.damaged(offset, "the record has no valid length")
        if start + length > len(data):
            return None
        body = data[start : start + length]
        if zlib.crc32(body) != checksum:
            raise self.damaged(offset, "the record does not match its checksum")
        return body
