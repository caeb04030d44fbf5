"""This directory comes first in the ``PYTHONPATH`` of a launched program."""
