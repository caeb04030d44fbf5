"""scikit-learn's parameter search, with each fit in a gang of its own."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "dask_gang.sklearn needs scikit-learn: pip install 'dask-gang[sklearn]'"
    ) from error

from dask_gang.sklearn._search import GangSearchCV

__all__ = ["GangSearchCV"]
