"""Leases on names: what locks, gangs, runs and turns have in common.

Two pure machines make every decision. `allocator` says who gets which names, and `life` says what
happens to one lease. `scheduler` connects both to the cluster, and `client` is the owner's end.
"""
