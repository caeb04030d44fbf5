"""How clients, the scheduler and workers talk. It knows nothing of the features.

`messages` is what travels and `stream` is the wire. `client`, `scheduler` and `worker` are its
three ends.

Each client and each worker has one stream to the scheduler, on a Dask comm of its own, because
Dask's own streams add a fixed delay and its RPCs take a connection for each waiter. A task that
takes a lock is a client too, through its worker's own ``Client``.
"""
