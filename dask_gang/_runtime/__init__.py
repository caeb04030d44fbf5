"""What every feature needs in its own process: who is calling, and how to wait and to pickle."""

from dask_gang._runtime import frames

# Every module that starts a thread imports this package first.
frames.mend()
