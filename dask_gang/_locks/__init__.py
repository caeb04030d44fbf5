"""`MultiLock`, and the code that makes it and ``distributed.MultiLock`` exclude each other.

Dask's own ``distributed.MultiLock`` is called a *stock* lock here.
"""
