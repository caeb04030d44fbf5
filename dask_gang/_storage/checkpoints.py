"""The checkpoint of a trial. Pickled trials name this class, so it has to stay here."""

from __future__ import annotations

from dataclasses import dataclass, field

from dask_gang._storage.store import Blob

#: The folder of a store that has the files.
FOLDER = "checkpoints"


@dataclass(frozen=True)
class Checkpoint:
    """The state after ``step`` steps: ``data`` itself, or a file and its checksum."""

    step: int
    data: bytes | memoryview = field(default=b"", repr=False)
    file: str = ""
    checksum: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Checkpoint, (self.step, bytes(self.data), self.file, self.checksum)

    @property
    def blob(self) -> Blob:
        return (
            Blob(f"{FOLDER}/{self.file}", 0, self.checksum) if self.file else Blob(data=self.data)
        )
