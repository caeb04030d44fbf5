"""What every feature needs in its own process: who is calling, and how to wait and to pickle."""
