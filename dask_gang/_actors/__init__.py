"""Hosts users' objects on workers, each on a thread of its own, outside Dask's tasks.

Calls go from `client` through `scheduler` to `worker`, and replies come back the same way, one
for each call and in order. The constructor is call number 0. Because the scheduler relays them,
it knows which actors are busy, and the client need not be able to reach the workers.
"""
