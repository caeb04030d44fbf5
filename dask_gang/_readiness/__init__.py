"""Learn that futures are done, by events and without moving their data.

`nests` finds the futures in a value. `foreign` adapts those of other libraries, and `polling`
watches the ones that offer no callback. `watch` subscribes to futures, and `callbacks` runs users'
functions on a loop or on `threads`.
"""

from dask_gang._readiness.callbacks import on_done
from dask_gang._readiness.nests import is_ready
from dask_gang._readiness.watch import ready

__all__ = ["is_ready", "on_done", "ready"]
