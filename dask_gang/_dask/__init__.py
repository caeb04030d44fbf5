"""The one place that touches Dask's private names. `patches` lists what each feature needs."""
