"""Brings the snapshot of a ``working_dir`` from its client to the hosts that need it.

Nothing is pushed. A host that lacks a snapshot asks the scheduler, and the scheduler asks the
client if it lacks it too. Both keep the latest few, so an unchanged one is not sent again.
"""

# Every process that can ask for a gang imports this package, and has to answer for its snapshots.
from dask_gang._code import client as client
