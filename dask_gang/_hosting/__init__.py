"""Runs users' code on workers, outside Dask's tasks: a `Call` on a `Host`.

A *host* is a thread or a child process that runs calls, and its *owner* is whoever sends them. An
actor is a host whose first call builds an object. A rank is a host with a single call.

Calls go from the owner through `scheduler` to `worker`, and one reply for each comes back the same
way. Because the scheduler relays them, it knows which hosts are busy, and the client need not be
able to reach the workers. An actor's owner that can reach the worker may use one of the `links`.
"""
