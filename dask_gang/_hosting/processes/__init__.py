"""Runs hosts in child processes of a worker, where they can be killed.

A child has an `Agent` and the same hosts as a worker, and runs them on its main thread. Its stream
leads to the worker, which relays between it and the scheduler. So a feature that works on threads
works in a child.

    worker      `worker` and `relay`, with a `process.Process` for each child, from the `launcher`
    template    has the libraries imported, and forks a monitor for each child
    monitor     is the child's parent: it reports its exit, and kills all that it leaves behind
    child       runs the hosts, and then its `ending`

The worker itself is never forked, because it has threads and an event loop.
"""
