"""How clients, the scheduler and workers talk. This package knows nothing of the features.

`messages` defines what travels, `stream` sends messages and matches answers to questions, and
`wire` carries their bytes. `client`, `scheduler` and `worker` are the three ends.

Each client and each worker has one stream to the scheduler, on a Dask comm of its own, because
Dask's own streams add a fixed delay and its RPCs take a connection for each waiter. A task that
takes a lock is a client too, through its worker's own ``Client``.
"""
