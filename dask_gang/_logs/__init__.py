"""A job's output, from where it is printed to the scheduler's disk."""
