"""Runs calls that can be suspended, on a fixed number of threads.

A `job` is one call. It runs on a greenlet of a `carrier` thread, and *parks* when it waits. An
``async def`` job runs its own event `loop` on that greenlet. `core` decides which job gets a slot
next, and `backlog` holds the children that have not started.
"""
