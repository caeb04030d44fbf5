"""Typed messages, and how they find their handlers. Each feature has a ``messages.py`` of its own.

A field may hold what msgpack carries, and lists arrive as tuples. Users' objects travel as bytes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from typing_extensions import dataclass_transform

from dask_gang import _errors
from dask_gang._errors import GangError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

#: One of our own errors on the wire: the name of its class, and its message.
Problem = tuple[str, str]

_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (*vars(_errors).values(), TypeError, ValueError)
    if isinstance(error, type) and issubclass(error, Exception)
}
_KINDS: dict[str, type[Message]] = {}


def is_expected(error: BaseException) -> bool:
    """Whether ``error`` is of a class that we raise on purpose, and that survives the wire."""
    return type(error).__name__ in _ERRORS


def to_problem(error: BaseException) -> Problem:
    name = type(error).__name__
    return (name, str(error)) if is_expected(error) else ("GangError", f"{name}: {error}")


def to_error(problem: Problem) -> Exception:
    return _ERRORS[problem[0]](problem[1])


@dataclass_transform()
class Message:
    """The base of all messages. Each subclass becomes a dataclass, and is sent by its name."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An import that Ctrl-C has cut short leaves classes behind whose module is gone.
        other = _KINDS.get(name := cls.__name__)
        if other is not None and getattr(sys.modules.get(other.__module__), name, None) is other:
            raise TypeError(f"there are two messages with the name {name}")
        _KINDS[name] = cls
        dataclass(cls)


class Question(Message, Generic[T]):
    """A message whose handler returns an answer of type ``T``, or an awaitable of it."""


class Latest:
    """A mixin for a message that outdates the previous one, which a slow peer may never get."""

    def subject(self) -> Hashable | None:
        """A message outdates only one with the same subject. With None it is always kept."""
        return getattr(self, "id", "")


class Expendable:
    """A mixin for output that may be left out if the peer lags. The peer is told of the gap."""

    def subject(self) -> Hashable:
        """The source of the output. Gaps are counted for each source."""
        raise NotImplementedError

    def left_out(self, before: Any) -> Message:
        """A report of the gap, which replaces ``before``: the previous report, or None."""
        raise NotImplementedError


class Addressed(Message):
    """A message that can go to a client, where the listener of its ``id`` gets it."""

    id: str


class Ended(Addressed):
    """The lease, job or pool with this id has ended. A closing channel tells every listener."""

    problem: Problem


class ClusterId(Message):
    """The first message to a worker: the id of its scheduler, which Dask does not tell it."""

    cluster: str


class PagePath(Message):
    """The first message to a client, if the scheduler serves the live page."""

    path: str


#: The environment variable in which the processes of a job have its id.
JOB_VARIABLE = "_DASK_GANG_JOB"


class RunsInJob(Message):
    """The first message from a client that runs in a process of a job."""

    job: str


def decode(kind: str, fields: dict[str, object]) -> Message:
    if kind not in _KINDS:
        raise GangError(f"unknown message {kind!r}")
    return _KINDS[kind](**fields)


def handles(kind: type[Message]) -> Callable[[F], F]:
    """Mark a method of a `Receiver` as the handler of one kind of message."""

    def mark(method: F) -> F:
        vars(method)["handles"] = kind
        return method

    return mark


class Receiver:
    """An object with methods that are marked by `handles`."""

    #: The name of the method for each kind of message, inherited ones included.
    handlers: ClassVar[dict[type[Message], str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = {f.handles: name for name, f in vars(cls).items() if hasattr(f, "handles")}
        cls.handlers = {**cls.handlers, **own}

    def receive(self, message: Message, *args: object) -> Any:
        if (name := self.handlers.get(type(message))) is None:
            raise GangError(f"{type(self).__name__} takes no message {type(message).__name__!r}")
        return getattr(self, name)(message, *args)


R = TypeVar("R", bound=Receiver)


class Router(Generic[R]):
    """The services of a scheduler or worker. Each message goes to the one that handles it."""

    def __init__(self) -> None:
        self.services: list[R] = []
        self._routes: dict[type[Message], R] = {}

    def add(self, service: R) -> None:
        self.services.append(service)
        self._routes.update(dict.fromkeys(service.handlers, service))

    def service(self, kind: type[T]) -> T:
        return next(service for service in self.services if isinstance(service, kind))

    def route(self, message: Message, *args: object) -> object:
        if (service := self._routes.get(type(message))) is None:
            raise GangError(f"no service here takes the message {type(message).__name__!r}")
        return service.receive(message, *args)
