"""Load balancing: `schedule` for anything that gives futures, and `Pool` for actors.

Both choose workers with `balancer`. Users call `pool` from any thread, and `batches` collects the
results of many items for it. On the client's loop, `supervisor` keeps the actors up and
`dispatcher` deals the items out to them.
"""

from dask_gang._pool.pool import Pool
from dask_gang._pool.scheduling import schedule

__all__ = ["Pool", "schedule"]
