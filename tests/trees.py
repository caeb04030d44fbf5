"""Recursive tasks that return the number of their leaves."""

import asyncio

from dask_gang import gather, spawn, task


@task
def tree(depth):
    return 1 if depth == 0 else sum(gather([spawn(tree, depth - 1), spawn(tree, depth - 1)]))


@task
async def async_tree(depth):
    if depth == 0:
        return 1
    return sum(await asyncio.gather(spawn(async_tree, depth - 1), spawn(async_tree, depth - 1)))
