"""`status`, `timeline` and `force_release`."""
