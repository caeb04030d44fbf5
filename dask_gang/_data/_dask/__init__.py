"""The private names of Dask's dataframes, arrays and task graphs."""
