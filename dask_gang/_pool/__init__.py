"""Load balancing: `schedule` for anything that gives futures, and `Pool` for actors.

Both choose workers with `balancer`. `pool` is what users call, from any thread. It hands items to
a `dispatcher` on the client's loop, and `batches` collects the results of many.
"""

from dask_gang._pool.pool import Pool
from dask_gang._pool.scheduling import schedule

__all__ = ["Pool", "schedule"]
