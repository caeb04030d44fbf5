"""`Folder`: a checkpoint that consists of files."""

from __future__ import annotations

import mmap
import os
import pickle
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

from dask_gang._errors import CheckpointError
from dask_gang._runtime.scope import current_scope

#: Larger files are memory-mapped while they are stored, which costs a descriptor but no memory.
_MAPPED = 2**24

#: The copies that were made outside any rank, trial or task. Nothing says when they are no longer
#: needed, since a path that was taken from one may outlast it. So they stay until the process ends.
_copies: dict[tuple[str, ...], Folder] = {}


class Folder(os.PathLike[str]):
    """The files in a local folder, as a checkpoint.

    The files are read during `Rank.report`, so you may delete the folder afterwards. The checkpoint
    comes back as another local folder, with the files of all the ranks that gave one. That copy
    lasts as long as the rank, or on the caller's side as long as the process.

    Ranks may give equal files of one name, but not different ones. Each rank gets a whole copy in
    its worker's local directory, and unpacks one rank's files at a time in memory. With
    ``wait=False``, `Rank.report` copies the files into memory.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        if not self._path.is_dir():
            raise NotADirectoryError(f"a Folder needs a folder that exists, not {self._path}")
        #: For a copy, the ids of the pickles that it was made from.
        self._sources: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self._path / name

    def __repr__(self) -> str:
        return f"Folder({str(self._path)!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle has the files, since the path would mean nothing to whoever loads it."""
        wrap = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        files = {name: data and wrap(data) for name, data in _contents(self._path).items()}
        return _unpack, (os.urandom(16).hex(), files)

    @classmethod
    def _copy(cls, sources: tuple[str, ...]) -> tuple[Folder, bool]:
        """A folder for the contents of these pickles, and whether it has yet to be filled."""
        scope = current_scope()
        if scope is None and sources in _copies and os.path.isdir(_copies[sources]):
            return _copies[sources], False
        # A worker's directory goes with the worker, even if a killed rank leaves this behind.
        parent = None if scope is None else getattr(scope.worker, "local_directory", None)
        folder = cls(tempfile.mkdtemp(prefix="dask-gang-", dir=parent))
        folder._sources = sources
        weakref.finalize(folder, _remove, os.fspath(folder), os.getpid())
        if scope is not None:
            # The callback's reference keeps the folder until the scope ends.
            scope.on_end(lambda: folder)
        return folder, True

    @classmethod
    def _merged(cls, folders: Sequence[Folder]) -> Folder:
        merged, is_new = cls._copy(tuple(id for folder in folders for id in folder._sources))
        for folder in folders if is_new else ():
            shutil.copytree(folder, merged, copy_function=_link, dirs_exist_ok=True)
        return merged._kept()

    def _kept(self) -> Folder:
        if current_scope() is None:
            _copies[self._sources] = self
        return self


def merge(folders: Sequence[Folder]) -> Folder:
    """One folder with the files of all these copies."""
    return folders[0] if len(folders) == 1 else Folder._merged(folders)


def checksums(folder: Folder) -> dict[str, int]:
    """The CRC-32 of each file, by its name within the folder."""
    contents = _contents(Path(folder))
    return {name: zlib.crc32(data) for name, data in contents.items() if data is not None}


def check_no_clash(listings: Iterable[tuple[int, Mapping[str, int]]]) -> None:
    """Raise if two ranks' `checksums` show different files of one name."""
    first: dict[str, tuple[int, int]] = {}
    for rank, listing in listings:
        for name, checksum in listing.items():
            other, known = first.setdefault(name, (rank, checksum))
            if known != checksum:
                raise CheckpointError(
                    f"ranks {other} and {rank} have given different files with the name {name!r}, "
                    "and their folders have to make one. Put rank.index into the name."
                )


def _contents(root: Path) -> dict[str, bytes | mmap.mmap | None]:
    """The bytes of each file, and None for each folder. Links are followed."""

    def fail(error: OSError) -> None:
        raise error

    found: dict[str, bytes | mmap.mmap | None] = {}
    for parent, folders, files in os.walk(root, onerror=fail, followlinks=True):
        for name in (*folders, *files):
            path = Path(parent, name)
            found[path.relative_to(root).as_posix()] = None if name in folders else _read(path)
    return found


def _read(path: Path) -> bytes | mmap.mmap:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise FileNotFoundError(f"{path} is neither a file nor a folder, nor a link to one")
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= _MAPPED:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _unpack(id: str, files: Mapping[str, bytes | None]) -> Folder:
    """Unpickle a `Folder`. Stored checkpoints name this function, so it has to stay here."""
    folder, is_new = Folder._copy((id,))
    for name, data in files.items() if is_new else ():
        (folder / name).mkdir() if data is None else (folder / name).write_bytes(data)
    return folder._kept()


def _link(source: str, target: str) -> None:
    if not os.path.exists(target):
        os.link(source, target)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child, such as a data loader, runs finalizers too.
        shutil.rmtree(path, ignore_errors=True)
