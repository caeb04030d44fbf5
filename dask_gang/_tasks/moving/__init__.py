"""Moves children to other workers, and brings their outcomes back.

The scheduler only introduces an idle worker, the `taker`, to a busy one, the `giver`. From then on
the two talk on a `link` of their own. The taker says when it wants work, and gets a *batch* of the
giver's oldest children, packed by `parcels`. They are its *visitors*, and it sends their outcomes
back in batches too. A child takes along the one that alone needs its result, as `chains` explains.
`exchange` ties these together on a worker.

A child that needs certain workers or resources is `placed` by Dask, as a task of its own.
"""
