"""Runs hosts in child processes of a worker, where they can be killed.

A *child* is such a process. It has an `Agent` and the same hosts as a worker, and runs them on its
main thread. Its stream leads to the worker, which relays between it and the scheduler. So a feature
that works on threads works in a child. A *program* is a user's command that has replaced a child by
``exec``.

    worker      `worker` and `relay`, with a `process.Process` for each child, from the `launcher`
    template    has the libraries imported, and forks a monitor for each child
    monitor     is the child's parent: it reports its exit, and kills all that it leaves behind
    child       runs the hosts, and then its `ending`

The worker itself is never forked, because it has threads and an event loop.

The scheduler sends `Isolate` before it opens a host, and the worker then relays every message with
that host's id. A child has only the services that set ``in_children``.

A worker keeps a template for each of its last four environments, in which ``CUDA_VISIBLE_DEVICES``
does not count. A template imports only the modules in `template.VETTED`, which start neither CUDA
nor OpenMP's threads. It imports one after its worker has seen that module in a child, or the
scheduler has named it in `WarmUp`, and only if its package is in ``gang.processes.preload``.
Children are new interpreters instead of forks if CUDA has started in the template all the same, if
``gang.processes.fork`` is off, and on systems other than Linux.

A child ends by Python's own exit after `Finish`, and at once when its pipe closes. A released gang
occupies its workers until they answer `EndProcesses`, and a job's last result or the closing of the
gang's client waits for those answers. A child that is told to stop runs its exit functions and
flushes its files, but waits for no thread. Shared memory of ours, of PyTorch and of
``multiprocessing`` goes with it. Only on Linux is a process found that has left the child's process
group and lost its parent. A child's memory includes that of the processes it has started, and
counts shared pages once.
"""
