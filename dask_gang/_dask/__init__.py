"""The one place that touches Dask's private names.

``tests/test_dask_names*.py`` fail when Dask moves one of them.
"""
