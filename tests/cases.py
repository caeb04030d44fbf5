"""Parameters of tests."""

import pytest


def slow(*values, **options):
    """One case of a parametrized test that only the slow suite runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
