"""The store of a detached job's checkpoints: its ``path``, or else the scheduler's disk."""

from __future__ import annotations

import contextvars
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from distributed import get_worker

from dask_gang._channel.messages import Question
from dask_gang._channel.worker import Agent, nearest_agent
from dask_gang._errors import CheckpointError, GangError
from dask_gang._jobs import messages
from dask_gang._jobs.disk import CHUNK
from dask_gang._storage.store import CheckpointStore

#: A function that asks the scheduler a question, and blocks until the answer.
Ask = Callable[[Question[Any]], Any]

#: The name of the run folder within a job's folder on the scheduler.
RUN = "run"
_MARK = "id"


class SchedulerStore(CheckpointStore):
    """A run folder on the scheduler's disk. Only the present attempt's ``token`` can write it."""

    def __init__(self, ask: Ask, job: str, token: str = "") -> None:
        super().__init__()
        self.is_shared, self._url = True, f"the scheduler's folder of {job}"
        self._job, self._token = job, token
        self._ask_scheduler = ask

    def __reduce__(self) -> tuple[object, ...]:
        return _for_rank, (self._job, self._token)

    @property
    def folder(self) -> None:
        return None

    def read_file(self, name: str) -> bytes | None:
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == CHUNK:
            question = messages.ReadFile(self._job, f"{RUN}/{name}", CHUNK * len(chunks))
            if (chunk := self._ask(question)) is None:
                return None
            chunks.append(chunk)
        return b"".join(chunks)

    def size_of(self, name: str) -> int | None:
        folder, _, file = f"{RUN}/{name}".rpartition("/")
        size: int | None = self._ask(messages.ListFiles(self._job, folder)).get(file)
        return size

    def names(self, folder: str) -> list[str]:
        files = self._ask(messages.ListFiles(self._job, f"{RUN}/{folder}"))
        return sorted(f"{folder}/{file}" for file in files)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(CheckpointError):
                self._ask(messages.DeleteFile(self._job, self._token, f"{RUN}/{name}"))

    @contextmanager
    def _writing(self, name: str) -> Iterator[Any]:
        part = partial(messages.WriteFile, self._job, self._token, f"{RUN}/{name}")
        yield (upload := _Upload(lambda *fields: self._ask(part(*fields))))
        upload.finish()

    def _ask(self, question: Question[Any]) -> Any:
        try:
            return self._ask_scheduler(question)
        except GangError as error:
            if type(error) is not GangError:  # Such as the loss for which the rank is stopped.
                raise
            raise CheckpointError(str(error)) from None


class _Upload:
    """A file that sends whole chunks. ``send(offset, data, is_last)`` waits for the scheduler."""

    def __init__(self, send: Callable[[int, bytes, bool], object]) -> None:
        self._send, self._offset, self._buffer = send, 0, bytearray()

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            room = CHUNK - len(self._buffer)
            self._buffer += view[:room]
            view = view[room:]
            if len(self._buffer) == CHUNK:
                self._send(self._offset, bytes(self._buffer), False)
                self._offset, self._buffer = self._offset + CHUNK, bytearray()

    def writelines(self, frames: Iterable[bytes | memoryview]) -> None:
        for frame in frames:
            self.write(frame)

    def finish(self) -> None:
        self._send(self._offset, bytes(self._buffer), True)


def asking_from(agent: Agent) -> Ask:
    """An `Ask` for any thread of a worker or child, except that of its event loop."""

    def ask(question: Question[Any]) -> Any:
        async def on_loop() -> Any:
            return await agent.stream.ask(question)

        return contextvars.Context().run(agent.background.submit, on_loop).result()

    return ask


def _for_rank(job: str, token: str) -> SchedulerStore:
    agent = nearest_agent(get_worker())
    assert agent is not None
    return SchedulerStore(asking_from(agent), job, token)


def mark(store: CheckpointStore) -> str:
    """The random id in the folder, made on first use, which tells it from others of its name."""
    if (found := store.read_file(_MARK)) is None:
        store.write(_MARK, [found := os.urandom(8).hex().encode()])
    return found.decode(errors="replace")


def shared_store(keeping: messages.Keeping, who: str) -> CheckpointStore:
    """The store of a job with a ``path``. Raise unless it is the folder that the caller saw."""
    assert keeping.location is not None
    store: CheckpointStore = pickle.loads(keeping.location)
    if (store.read_file(_MARK) or b"").decode(errors="replace") != keeping.mark:
        raise CheckpointError(
            f"{who} does not see the folder {store} that the job's caller saw, or it has been "
            "deleted. The path of a detached job must be shared by the caller and all its workers. "
            "Without a path, its checkpoints go to the scheduler's disk."
        )
    return store
