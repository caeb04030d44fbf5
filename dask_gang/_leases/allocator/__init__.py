"""The allocator: a pure state machine with no I/O, no clock and no Dask.

The rules:

1. A request asks for ``count`` of some names, and gets them all at once or none. No name has two
   holders, but see rule 8.
2. Waiters are in order of priority, then of arrival. Whenever names come free, each waiter in
   that order takes them if they are enough.
3. A grant *passes* every earlier waiter that could have used one of its names. A waiter that has
   been passed ``max_overtakes`` times is *starved*: its names are kept from all later waiters.
   Rules 11 to 14 refine that for *gangs*, the requests that draw on a group.
4. A request may have a held one as its parent. Its grant passes only its siblings. It ignores a
   starved waiter that itself waits, directly or not, for one of its ancestors.
5. A holder is taken to wait for its descendants. A request that would close a cycle of waits is
   refused.
6. A holder that *lends* (a gang) has a private copy of each of its names, for which its
   descendants compete. When it lets a name go, the holder of the copy inherits the name.
7. A request may draw on a *group*, whose names change, or on those of its own names that are in
   the group. While these cannot meet it, the request is *infeasible*: it is not passed, and
   nothing is kept for it.
8. A name may have a *capacity*, and a request may use only a *share* of each name. Such requests
   hold a name together while their shares fit, and take the fullest names first. A lender's copy
   has its share as its capacity.
9. A waiter that could start if some *preemptible* holders of a lower priority were gone *claims*
   what it would then take, which keeps that from later waiters. Those holders are its *victims*:
   as few as will do, and then those of the lowest priority. A victim that no claim needs any more
   is spared. Ending a victim is up to the caller.
10. With *fair* order, the account that has lately held least, for its weight, goes first within a
    priority. The request of an account that has no other is starved from the start.
11. Without ``max_overtakes``, a wide gang among many names may be passed more often than the 8
    times of a lock, but not by a lower priority. Each group and each name has a *queue*, and in a
    long one only the *first* gang is passed. A first gang is starved at once if stated limits
    *promise* it a start.
12. A holder with a *limit* is taken to stay until then. Ending it is up to the caller. A starved
    gang's start is the time at which those limits leave it room.
13. When no other waiter can start, a gang may *backfill*, the shortest first within its priority
    and account. It may take a name that is kept for a gang if it ends by that one's start, or if
    that one can then do without the name and it is kept for no second waiter. Of gangs that are
    alike only the shortest is tried. It passes only first gangs, and locks.
14. A gang that *borrows* may backfill on any name that is kept for a gang, which becomes its
    *creditor*. Without ``max_overtakes``, so does each first gang that it would pass. It may then
    be a victim of its creditors and of older gangs of its priority. Those claim as soon as they
    are first or a creditor. A victim's next request takes over its *place*, so that it becomes
    the oldest in the end.

An illegal event raises ValueError or KeyError and changes nothing.

`machine` is the interface: it takes events and answers questions. `books` keeps the state, in the
classes of `model`, and marks the queues that an event has affected. `decider` goes through those
and makes the grants and claims. A queue has a *lane* for each kind of waiter, and the decider skips
a hopeless lane as a whole. So the cost of an event grows with the workers, with the distinct sizes,
shares and accounts that wait, and with the standing claims, but hardly with the number of waiters.
The tests check all this against a naive reference.
"""

from dask_gang._leases.allocator.accounts import Fairness
from dask_gang._leases.allocator.answers import (
    Deadlocked,
    Decision,
    Granted,
    Name,
    Preempted,
    Spared,
    Wait,
)
from dask_gang._leases.allocator.machine import Allocator
from dask_gang._leases.allocator.model import Placement

__all__ = [
    "Allocator",
    "Deadlocked",
    "Decision",
    "Fairness",
    "Granted",
    "Name",
    "Placement",
    "Preempted",
    "Spared",
    "Wait",
]
