"""The one store of checkpoints: in memory, or on any fsspec file system.

The store keeps named pickles, and verifies their checksums as it reads. A run's manifest or a
trial's journal is written after them, and says which of them count. The methods block on I/O.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_gang._arguments import shown
from dask_gang._errors import CheckpointError, GangError
from dask_gang._storage.files import writing_atomically
from dask_gang._text import printable

Frames = Sequence[bytes | memoryview]

#: A write is cut into slices of this many bytes, between which it can be stopped.
_SLICE = 2**24
#: A URL's user and password, and its query, where tokens go. A password may have slashes.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/]*:.*|[^/]*)@|\?.*")


class Blob(NamedTuple):
    """One pickle in a store. It has ``data`` if it is in memory, and a ``file`` if on disk."""

    file: str = ""
    size: int = 0
    checksum: int = 0
    data: bytes | memoryview | None = None


class CheckpointStore:
    """A folder or URL of pickles. Without a ``path`` it keeps nothing, and blobs hold the data."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        """Check the arguments, without touching any file."""
        if path is not None and (not isinstance(path, str | os.PathLike) or not os.fspath(path)):
            kind = ValueError if path == "" else TypeError
            raise kind(f"path must be the path of a folder or a URL, not {shown(path)}")
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"storage_options must be a mapping, not {type(options).__name__}")
        text = "" if path is None else os.fsdecode(path)
        if not isinstance(path, str) and re.match(r"\w\w+:/", text):
            raise ValueError("a URL must be a string, since a Path drops one of its slashes")
        #: Whether every worker reaches the store, as with a URL. A plain path is on one machine.
        self.is_shared = "://" in text
        if options and not self.is_shared:
            raise ValueError("storage_options needs a path that is a URL, such as s3://bucket/run")
        self._url = text if self.is_shared or not text else str(Path(text).expanduser().resolve())
        self._options = dict(options or {})
        if self.is_shared and self.folder is not None:
            self._url = f"file://{self.folder}"  # Workers have other current directories.
        elif self.is_shared and "memory" in self._fs.protocol:
            raise ValueError("each process has a memory:// of its own. Leave path out instead.")

    def __str__(self) -> str:
        """The path or URL, without credentials."""
        return printable(_CREDENTIALS.sub("", self._url) if self.is_shared else self._url)

    def __repr__(self) -> str:
        return f"<CheckpointStore {self}>"

    def __reduce__(self) -> tuple[object, ...]:
        return CheckpointStore, (self._url or None, self._options)

    @property
    def in_memory(self) -> bool:
        return not self._url

    @property
    def folder(self) -> Path | None:
        """The store's local folder, or None if it is on a remote file system."""
        return Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    def shared(self) -> CheckpointStore:
        """The same folder, as storage that workers reach too."""
        return self if self.is_shared else CheckpointStore(f"file://{self._url}")

    def write(self, name: str, frames: Frames, check: Callable[[], object] = str) -> Blob:
        """Store the bytes whole or not at all. ``check()`` may raise to stop a long write."""
        size = sum(map(len, frames))
        if self.in_memory:
            data = frames[0] if len(frames) == 1 else b"".join(frames)
            return Blob("", size, _checksum(frames), data)
        with self._naming("write", name), self._writing(name) as file:
            if size <= _SLICE:
                file.writelines(frames)
                return Blob(name, size, _checksum(frames))
            with ThreadPoolExecutor(1) as beside:  # CRC and write both release the GIL.
                checksum = beside.submit(_checksum, frames)
                for frame in [memoryview(frame) for frame in frames]:
                    for start in range(0, len(frame), _SLICE):
                        check()
                        file.write(frame[start : start + _SLICE])
        return Blob(name, size, checksum.result())

    def read(self, blob: Blob) -> bytes | memoryview:
        if blob.data is not None:
            return blob.data
        if (data := self.read_file(blob.file)) is None:
            raise CheckpointError(f"{self._shown(blob.file)} is missing")
        if zlib.crc32(data) != blob.checksum:
            raise CheckpointError(f"{self._shown(blob.file)} is damaged")
        return data

    def read_file(self, name: str) -> bytes | None:
        """The file's bytes, or None if there is no such file."""
        with self._naming("read", name), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(f"{self._root}/{name}"))
        return None

    def size_of(self, name: str) -> int | None:
        """The file's size, or None if there is no such file."""
        with self._naming("read", name), suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            return int(self._fs.size(f"{self._root}/{name}"))
        return None

    def names(self, folder: str) -> list[str]:
        """The names of the files in one of its folders, each with that folder before it."""
        with self._naming("list", folder), suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            paths = self._fs.ls(f"{self._root}/{folder}", detail=False)
            return sorted(f"{folder}/{path.rpartition('/')[2]}" for path in paths)
        return []

    def delete(self, names: Iterable[str]) -> None:
        """Delete files. Any that cannot be deleted now are left for a later sweep."""
        for name in names:
            with suppress(CheckpointError), self._naming("delete", name):
                self._fs.rm_file(f"{self._root}/{name}")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        if not self.is_shared:
            return LocalFileSystem(), self._url
        try:
            fs, root = fsspec.core.url_to_fs(self._url, **self._options)
        except ImportError as error:
            raise self._error("use", "", error) from None
        except (TypeError, ValueError) as error:
            raise ValueError(str(self._error("use", "", error))) from None
        except Exception as error:
            raise self._error("use", "", error) from None
        return fs, root.rstrip("/")

    @property
    def _fs(self) -> Any:
        return self._opened[0]

    @property
    def _root(self) -> str:
        return self._opened[1]

    @contextmanager
    def _writing(self, name: str) -> Iterator[BinaryIO]:
        if (folder := self.folder) is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with writing_atomically(folder / name) as file:
                yield file
            return
        # An object appears only when it is closed. A store with real folders needs them made.
        if not getattr(self._fs, "async_impl", False):
            self._fs.makedirs(f"{self._root}/{name}".rpartition("/")[0], exist_ok=True)
        file = self._fs.open(f"{self._root}/{name}", "wb", autocommit=False)
        try:
            yield file
            file.close()
            file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            raise

    @contextmanager
    def _naming(self, verb: str, name: str) -> Iterator[None]:
        """Raise any file system's error as a `CheckpointError`, whose text has no credentials."""
        try:
            yield
        except GangError:
            raise
        except Exception as error:
            raise self._error(verb, name, error) from None

    def _error(self, verb: str, name: str, error: Exception) -> CheckpointError:
        why = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        in_url = re.split(r"[:@?&=]", ":".join(_CREDENTIALS.findall(self._url)))
        secrets = [*_texts(self._options), *in_url]
        for secret in sorted(filter(lambda text: len(text) > 3, secrets), key=len, reverse=True):
            why = why.replace(secret, "***")
        text = f"cannot {verb} {self._shown(name)}: {why}"
        number = getattr(error, "errno", None)
        return CheckpointError(text) if number is None else CheckpointError(number, text)

    def _shown(self, name: str) -> str:
        return f"{str(self).rstrip('/')}/{name}" if name else str(self)


def _checksum(frames: Frames) -> int:
    checksum = 0
    for frame in frames:
        checksum = zlib.crc32(frame, checksum)
    return checksum


def _texts(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str):
            yield value
