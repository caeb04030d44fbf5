"""What every feature needs in its own process: who is calling, how to wait, and the settings."""

from dask_gang._runtime import frames

# Every module that starts a thread imports this package first.
frames.mend()
