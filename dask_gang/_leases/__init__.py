"""Leases on names: what locks, gangs, runs and turns have in common.

Two pure machines make every decision. `allocator` says who gets which names, and `life` says what
happens to one lease. `scheduler` connects both to the cluster, and `client` is the owner's end.

`scheduler` has one method for each effect in the table of `life`. The allocator knows only gangs,
and only plans with time limits. `notices` has the clock, whose notice is the event ``PREEMPT``, and
`departures` gives the same notice for a worker's planned end. Once any worker has a lifetime, gangs
with different time limits have different groups. A gang with declared resources is ``CLEARING``
until its members have withheld its part from Dask's tasks. `recovery` quarantines a stuck worker
for as long as another gang, a Dask actor or anything in ``Recovery.residents`` is there.
"""
