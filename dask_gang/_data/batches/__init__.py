"""`Batches`: streams collections into ranks, the same way on a gang of any size.

`survey` counts and hashes the partitions once. From those counts the pure `plan` says where each
row goes. In a rank, `stream` has `partitions` compute what the plan asks for, and `chunks` move
those rows to their *places*: their positions among all the rows that the rank gets in an epoch.
"""
