"""What the allocator answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

#: What is locked: a user's value, or the address of a worker.
Name = Any


@dataclass(frozen=True)
class Granted:
    id: str
    names: tuple[Name, ...]
    token: int


@dataclass(frozen=True)
class Deadlocked:
    """A refusal. Each step is (waiter, name, holder), and that holder waits for the next waiter."""

    id: str
    cycle: tuple[tuple[str, Name, str], ...]


@dataclass(frozen=True)
class Preempted:
    """A holder has become a victim: it has to give way to a waiter."""

    id: str


@dataclass(frozen=True)
class Spared:
    """A holder is no longer a victim."""

    id: str


Decision = Granted | Deadlocked | Preempted | Spared


@dataclass(frozen=True)
class Wait:
    """Why a request waits: the first few names in its way, each with a request's id.

    That request holds the name (``held``), or the name is kept for it (``kept``).
    """

    infeasible: bool
    held: tuple[tuple[Name, str], ...]
    kept: tuple[tuple[Name, str], ...]
