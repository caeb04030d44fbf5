"""`status`, `timeline`, `force_release`, and the commands that are built on them."""
