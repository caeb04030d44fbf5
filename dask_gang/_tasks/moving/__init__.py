"""Moves children to other workers, and brings their outcomes back.

The scheduler only introduces an idle worker, the `taker`, to a busy one, the `giver`. From then on
the two talk on a `link` of their own. The taker asks for work with a *wish*, and gets a *batch* of
the giver's oldest children, pickled by `parcels`. On the taker those children are *visitors*, and
their outcomes go back in batches too. `cargo` carries large arguments and results separately. A
child takes along the only child that needs its result, as `chains` explains. `exchange` ties these
parts together on a worker.

A child that needs certain workers or resources is `placed` by Dask, as a task of its own.
"""
