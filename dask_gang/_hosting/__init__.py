"""Runs users' code on workers, outside Dask's tasks: a `Call` on a `Host`.

Calls go from the owner through `scheduler` to `worker`, and replies come back the same way, one
for each call and in order. An actor is a host whose first call builds an object. A rank is a host
with a single call. Because the scheduler relays them, it knows which hosts are busy, and the client
need not be able to reach the workers.
"""
