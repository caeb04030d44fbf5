"""Leases on names: what locks, gangs, runs and turns have in common.

A *name* is what is locked: a user's value, or a worker's address. A *lease* is one request for
names, from its arrival until they are free again. Two state machines without I/O make every
decision: `allocator` says who gets which names, and `life` says what happens to one lease.
`scheduler` connects both to the cluster, and `client` is the owner's end.

Around those, `notices` warns a gang and then ends it, for a preemption or a time limit; the
allocator only plans with limits, and ends nobody. `departures` gives the same notice before a
worker's planned end. `recovery` restarts a worker whose aborted code does not stop, or quarantines
it for as long as another gang, a Dask actor or anything in `Recovery.residents` is there.

Once any worker has a lifetime, gangs with different time limits draw on different groups of
workers. A gang that uses declared resources stays in the state ``CLEARING`` until its members have
withheld its part from Dask's tasks.
"""
