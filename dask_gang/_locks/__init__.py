"""Leases on names.

`allocator` decides every grant. On the scheduler, `scheduler` adapts it to the cluster and
`stock_scheduler` feeds it the requests of ``distributed.MultiLock``. On the client, `lease` is the
state of one request, under `multilock`, `stock_client` and the gangs.
"""
