"""Spreading collections over a gang, and keeping their rows paired.

One ``distribute`` goes through these steps:

1. `sources` starts the inputs. `_dask.frames` first persists each step that several dataframes
   share and that may vary, and `_dask.graphs` opens the tasks into which Dask has fused one step
   twice. `_dask.conversions` finds the frame of an array, and `further` runs the array's later
   steps on that frame's rows.
2. `tables` has tasks measure and hash the partitions, and on the scheduler `lineage` lists the
   steps that could have reordered each collection. From these two, `pairing` gives its verdict.
   `categories` unites the categories.
3. `distribute` cuts every collection at the same rows. For ``shuffle`` and ``groups``, the tasks of
   `mixing` then deal the rows to the members.

A gang's ``data`` gets the same verdict from a `DataCheck` on the scheduler, which also compares
each attempt's fingerprints with the first attempt's. The check asks the workers'
`MeasuringService`, so it needs neither a client nor a thread of Dask's.

For `Batches`, `batches.survey` plans the collections but starts nothing, and has tasks count and
hash each partition for the same verdict. From the counts, `batches.plan` cuts an epoch into
*lanes*, each of which fills its own slots of every batch. A rank's threads compute or fetch the
partitions under its slots, and compare their hashes.
"""
