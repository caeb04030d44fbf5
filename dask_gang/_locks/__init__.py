"""`MultiLock`, and the means by which ``distributed.MultiLock`` shares its names."""
