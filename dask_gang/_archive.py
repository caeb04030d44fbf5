"""Takes the snapshot of a ``working_dir``, and unpacks it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
import tarfile
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from dask.utils import format_bytes
from pathspec import GitIgnoreSpec

from dask_gang._arguments import shown
from dask_gang._runtime import settings
from dask_gang._text import listing

_LEFT_OUT = frozenset({".git", ".env", "__pycache__"})
#: Unpacked files get this modification time, which tells them from those that a job has written. It
#: is in 2000 and not 1970, because a job may zip them, and zip has no dates before 1980.
_UNTOUCHED = 946_684_800
#: pathspec also applies a pattern to all that is inside a match, and then disagrees with git about
#: exceptions such as ``!*/``. With these ends on paths and patterns, each entry is judged alone.
_FOLDER_END, _FILE_END, _ANY_END = "\0d", "\0f", "\0?"

#: Each ``.gitignore`` that applies, the outermost first, with the folder that has it.
_Rules = Sequence[tuple[Path, GitIgnoreSpec]]


class Archive(str):
    """A snapshot in an unnamed tar file. As a string, and so in a message, it is its digest."""

    folder: Path
    _file: IO[bytes]
    _reading: threading.Lock

    def read(self, offset: int, count: int) -> bytes:
        with self._reading:
            self._file.seek(offset)
            return self._file.read(count)

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Archive:
        return self


#: The snapshots of this process by digest, for as long as a spec refers to them.
archives: weakref.WeakValueDictionary[str, Archive] = weakref.WeakValueDictionary()


class _Found(NamedTuple):
    path: Path
    name: str
    status: os.stat_result

    @property
    def size(self) -> int:
        return self.status.st_size if stat.S_ISREG(self.status.st_mode) else 0


def take(value: object, name: str = "working_dir") -> Archive:
    """Take a snapshot of a folder. Its digest does not depend on the files' times and owners."""
    if isinstance(value, Archive):
        return value
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be the path of a folder, not {shown(value)}")
    folder = Path(os.fsdecode(value)).expanduser().resolve()
    if not folder.is_dir():
        raise ValueError(f"{name} must be a folder on this machine, and {shown(value)} is none")
    try:
        entries = list(_walk(folder, "", _rules_above(folder), {folder}))
        _check_size(entries, folder)
        return _pack(entries, folder)
    except OSError as error:
        raise ValueError(f"cannot take a snapshot of {name}: {error}") from error


def _rules_in(folder: Path) -> _Rules:
    if not (file := folder / ".gitignore").is_file():
        return []
    patterns: list[Any] = []
    for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
        line = re.sub(r"(?<!\\) +$", "", line)
        end = _FOLDER_END if line.endswith("/") else _ANY_END
        line = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
        with suppress(ValueError, re.error):  # Git skips an invalid pattern too.
            patterns += GitIgnoreSpec.from_lines([line + end] if line else []).patterns
    return [(folder, GitIgnoreSpec(patterns))]


def _rules_above(folder: Path) -> _Rules:
    """The repository's rules from above ``folder``, or none if they ignore ``folder`` itself."""
    rules: list[tuple[Path, GitIgnoreSpec]] = []
    root = next((one for one in (folder, *folder.parents) if (one / ".git").exists()), folder)
    for parent in reversed(folder.parents):
        if parent.is_relative_to(root):
            rules += _rules_in(parent)
    return [] if _is_ignored(folder, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    end = _FOLDER_END if is_folder else _FILE_END
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + end).include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, prefix: str, rules: _Rules, around: set[Path]) -> Iterator[_Found]:
    """Yield the entries to pack, following links, since workers lack their targets.

    ``around`` has the real paths of the enclosing folders, to stop at a cycle of links.
    """
    rules = [*rules, *_rules_in(folder)]
    for path in sorted(folder.iterdir()):
        if path.name in _LEFT_OUT or not path.exists():
            continue
        entry = _Found(path, prefix + path.name, path.stat())
        is_folder = stat.S_ISDIR(entry.status.st_mode)
        if _is_ignored(path, is_folder, rules):
            continue
        if stat.S_ISREG(entry.status.st_mode):
            yield entry
        elif is_folder and (real := path.resolve()) not in around and not _is_environment(path):
            yield entry
            yield from _walk(path, f"{entry.name}/", rules, around | {real})


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _check_size(entries: Sequence[_Found], folder: Path) -> None:
    if (total := sum(entry.size for entry in entries)) <= (limit := settings.MAX_CODE_SIZE.get()):
        return
    tops = Counter[str]()
    for entry in entries:
        top, slash, _ = entry.name.partition("/")
        tops[top + slash] += entry.size
    largest = [f"{top} ({format_bytes(size)})" for top, size in tops.most_common(5) if size]
    heaviest = max(entries, key=lambda entry: entry.size)
    if "/" in heaviest.name:
        largest.append(f"and of the files {heaviest.name} ({format_bytes(heaviest.size)})")
    raise ValueError(
        f"working_dir {shown(str(folder))} has {format_bytes(total)}, and the limit is "
        f"{format_bytes(limit)} (gang.working-dir.max-size). Its largest entries are "
        f"{listing(largest, 6)}. List what the job does not need in .gitignore."
    )


def _pack(entries: Sequence[_Found], folder: Path) -> Archive:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for entry in entries:
                info = tarfile.TarInfo(entry.name)
                info.mode = 0o755 if entry.status.st_mode & stat.S_IXUSR else 0o644
                if stat.S_ISDIR(entry.status.st_mode):
                    info.type = tarfile.DIRTYPE
                    tar.addfile(info)
                    continue
                with open(entry.path, "rb") as source:
                    info.size = os.fstat(source.fileno()).st_size
                    tar.addfile(info, source)
        file.seek(0)
        digest = hashlib.sha256()
        while chunk := file.read(2**20):
            digest.update(chunk)
    except BaseException:
        file.close()
        raise
    archive = Archive(digest.hexdigest())
    archive.folder, archive._file, archive._reading = folder, file, threading.Lock()
    weakref.finalize(archive, file.close)
    return archives.setdefault(str(archive), archive)


def unpack(file: Path, folder: Path) -> None:
    folder.mkdir()
    with tarfile.open(file) as tar:
        for info in tar:
            path = folder / info.name
            if (source := tar.extractfile(info)) is None:
                path.mkdir()
                continue
            with open(path, "wb") as target:
                shutil.copyfileobj(source, target)
            path.chmod(info.mode)
            os.utime(path, (_UNTOUCHED, _UNTOUCHED))


def remove_unpacked(folder: Path) -> bool:
    """Delete a copy, except for files that the job has written. Return whether there are any."""
    for parent, _, files in os.walk(folder, topdown=False):
        for path in [Path(parent, name) for name in files]:
            if path.parent.name == "__pycache__" or path.lstat().st_mtime == _UNTOUCHED:
                path.unlink()
        if not os.listdir(parent):
            os.rmdir(parent)
    return folder.exists()
