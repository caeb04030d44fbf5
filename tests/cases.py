"""Parameters of tests."""

import pytest


def slow(*values, **options):
    """One case of a parametrized test that only the slow suite runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def every(count, values):
    """Cases of one parameter, of which the quick suite runs every ``count``-th."""
    return [slow(value) if index % count else value for index, value in enumerate(values)]
