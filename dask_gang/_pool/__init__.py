"""Load balancing: `schedule` for anything that gives futures, and `Pool` for actors.

Both choose workers with `balancer`. Users call `pool` from any thread, and `batches` collects the
results of many items for it. On the client's loop, `supervisor` keeps the actors up,
`dispatcher` deals the items out to them, and `broadcasts` calls them all.

A pool's state is on its client, and the scheduler only offers it workers and shows it. Calls go on
streams straight to the workers, so the scheduler hears only when an actor becomes busy or idle.
"""

from dask_gang._hosting.actor_host import actor_index
from dask_gang._pool.pool import Pool
from dask_gang._pool.scheduling import schedule

__all__ = ["Pool", "actor_index", "schedule"]
