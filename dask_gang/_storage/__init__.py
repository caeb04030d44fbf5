"""The one store of checkpoints, for trials and for runs: in memory, on disk or at a URL."""
