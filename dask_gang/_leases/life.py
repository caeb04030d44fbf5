"""The life of one lease, as a pure state machine: events in, effects out, and no I/O.

The rules:

1. A request waits until it is granted or ended. If it never held anything, ending frees it.
2. There are three ways to end. The owner *releases* it when all went well, and *aborts* it when
   its block failed or was interrupted. Anybody else *revokes* it, and then the owner is told why.
3. Code that runs under a lease *occupies* its worker. When a held lease ends, features get one
   last chance to declare such code. The lease then *settles*, and gives up the unoccupied names.
4. It is freed as soon as it has settled and nothing occupies it, and never before.
5. After a release, code may take as long as it likes. After an abort or a revocation it has a
   grace in which to stop. Once that is over, its workers are recovered.
6. A request may be *assigned* its names before it is granted, while Dask's tasks clear out of the
   resources that it uses. To its owner it is still waiting.
7. A request is *deferred* while it needs something other than names first, such as its data. It is
   seen, and it times out and ends like any other, but it has no place in the queue yet.
8. A held lease that is *preempted* goes on as before, but has notice. Unless it is *spared* or
   ends before the notice is over, it is revoked. The end of a time limit comes in the same way,
   and so does the planned end of a worker.

An event that has no row in the table raises ValueError and changes nothing.
"""

from __future__ import annotations

from enum import IntEnum, auto


class State(IntEnum):
    DEFERRED = auto()
    WAITING = auto()
    CLEARING = auto()
    HELD = auto()
    YIELDING = auto()
    #: These two states last only while the effects of the lease's end are carried out.
    RELEASING = auto()
    ABORTING = auto()
    DRAINING = auto()
    STOPPING = auto()
    STUCK = auto()
    FREED = auto()


class Event(IntEnum):
    DEFER = auto()
    QUEUE = auto()
    ASSIGN = auto()
    GRANT = auto()
    RENEW = auto()
    PREEMPT = auto()
    SPARE = auto()
    RELEASE = auto()
    ABORT = auto()
    REVOKE = auto()
    SETTLE = auto()
    OCCUPY = auto()
    VACATE = auto()
    GRACE_OVER = auto()


class Effect(IntEnum):
    """What the scheduler has to do. `LeaseService` has a method for each."""

    START_TTL = auto()
    ANNOUNCE_ASSIGNMENT = auto()
    ANNOUNCE_GRANT = auto()
    GIVE_NOTICE = auto()
    WITHDRAW_NOTICE = auto()
    DETACH = auto()
    TELL_OWNER = auto()
    ABORT_INNER = auto()
    ANNOUNCE_END = auto()
    SETTLE = auto()
    START_GRACE = auto()
    FREE_IDLE_NAMES = auto()
    RECOVER = auto()
    FREE = auto()


Effects = tuple[Effect, ...]

_S, _E, _DO = State, Event, Effect
_GRANT = _S.HELD, (_DO.START_TTL, _DO.ANNOUNCE_GRANT)
_ABORT = (_DO.ABORT_INNER, _DO.ANNOUNCE_END, _DO.SETTLE)
_Rows = dict[tuple[State, Event], tuple[State, Effects]]


def _while_waiting(state: State) -> _Rows:
    return {
        (state, _E.RELEASE): (_S.FREED, (_DO.DETACH, _DO.ANNOUNCE_END, _DO.FREE)),
        (state, _E.ABORT): (_S.FREED, (_DO.DETACH, _DO.ANNOUNCE_END, _DO.FREE)),
        (state, _E.REVOKE): (_S.FREED, (_DO.DETACH, _DO.TELL_OWNER, _DO.ANNOUNCE_END, _DO.FREE)),
    }


def _while_held(state: State) -> _Rows:
    return {
        (state, _E.RENEW): (state, (_DO.START_TTL,)),
        (state, _E.OCCUPY): (state, ()),
        (state, _E.VACATE): (state, ()),
        (state, _E.RELEASE): (_S.RELEASING, (_DO.DETACH, _DO.ANNOUNCE_END, _DO.SETTLE)),
        (state, _E.ABORT): (_S.ABORTING, (_DO.DETACH, *_ABORT)),
        (state, _E.REVOKE): (_S.ABORTING, (_DO.DETACH, _DO.TELL_OWNER, *_ABORT)),
    }


TABLE: _Rows = {
    **_while_waiting(_S.WAITING),
    (_S.WAITING, _E.GRANT): _GRANT,
    (_S.WAITING, _E.DEFER): (_S.DEFERRED, ()),
    **_while_waiting(_S.DEFERRED),
    (_S.DEFERRED, _E.QUEUE): (_S.WAITING, ()),
    (_S.WAITING, _E.ASSIGN): (_S.CLEARING, (_DO.ANNOUNCE_ASSIGNMENT,)),
    **_while_waiting(_S.CLEARING),
    (_S.CLEARING, _E.GRANT): _GRANT,
    **_while_held(_S.HELD),
    (_S.HELD, _E.PREEMPT): (_S.YIELDING, (_DO.GIVE_NOTICE,)),
    **_while_held(_S.YIELDING),
    (_S.YIELDING, _E.SPARE): (_S.HELD, (_DO.WITHDRAW_NOTICE,)),
    (_S.RELEASING, _E.OCCUPY): (_S.RELEASING, ()),
    (_S.RELEASING, _E.VACATE): (_S.RELEASING, ()),
    (_S.RELEASING, _E.SETTLE): (_S.DRAINING, (_DO.FREE_IDLE_NAMES,)),
    (_S.ABORTING, _E.OCCUPY): (_S.ABORTING, ()),
    (_S.ABORTING, _E.VACATE): (_S.ABORTING, ()),
    (_S.ABORTING, _E.SETTLE): (_S.STOPPING, (_DO.START_GRACE, _DO.FREE_IDLE_NAMES)),
    (_S.DRAINING, _E.VACATE): (_S.DRAINING, (_DO.FREE_IDLE_NAMES,)),
    (_S.STOPPING, _E.VACATE): (_S.STOPPING, (_DO.FREE_IDLE_NAMES,)),
    (_S.STOPPING, _E.GRACE_OVER): (_S.STUCK, (_DO.RECOVER,)),
    # The restart of a worker occupies it too.
    (_S.STUCK, _E.OCCUPY): (_S.STUCK, ()),
    (_S.STUCK, _E.VACATE): (_S.STUCK, (_DO.FREE_IDLE_NAMES,)),
}

NOT_YET_HELD = frozenset({_S.DEFERRED, _S.WAITING, _S.CLEARING})
STILL_HELD = frozenset({_S.HELD, _S.YIELDING})
#: By rule 4, a row that leads to one of these frees the lease instead if nothing occupies it.
SETTLED = frozenset({_S.DRAINING, _S.STOPPING, _S.STUCK})


class Life:
    __slots__ = ("aborted", "occupants", "state")

    def __init__(self) -> None:
        self.state = State.WAITING
        #: Whether the lease was aborted or revoked, so that its work has to stop.
        self.aborted = False
        #: For each worker, a description of each piece of code that runs there, by a unique ticket.
        self.occupants: dict[str, dict[object, str]] = {}

    def handle(self, event: Event) -> Effects:
        """Apply an event and return its effects. For a worker's, call `occupy` or `vacate`."""
        state, effects = self._row(event)
        if state in SETTLED and not self.occupants:
            state, effects = State.FREED, (Effect.FREE,)
        self.state = state
        self.aborted |= event is Event.ABORT or event is Event.REVOKE
        return effects

    def occupy(self, worker: str, ticket: object, what: str) -> Effects:
        if self.state in SETTLED and worker not in self.occupants:
            raise ValueError(f"the lease has given up {worker}")
        effects = self.handle(Event.OCCUPY)
        self.occupants.setdefault(worker, {})[ticket] = what
        return effects

    def vacate(self, worker: str) -> Effects:
        self._row(Event.VACATE)
        if self.occupants.pop(worker, None) is None:
            raise ValueError(f"nothing occupies {worker}")
        return self.handle(Event.VACATE)

    def _row(self, event: Event) -> tuple[State, Effects]:
        if (row := TABLE.get((self.state, event))) is None:
            raise ValueError(f"a lease that is {self.state.name} cannot take {event.name}")
        return row
