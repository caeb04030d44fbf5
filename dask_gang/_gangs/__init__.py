"""Gangs: leases on workers, and the work that runs under them.

The folders `client`, `scheduler` and `worker` say in which process their code runs.

`reserve` opens a lease with the caller as its owner, and ``with`` puts a `Block` into the caller's
context. Each graph that is submitted in the block is annotated with the gang's id, and
`ConfinementService` restricts its tasks to the members. Waiting gangs that need the same of a
worker share a *group* of the allocator, which `ReservationService` keeps in step with the cluster.
Leaving the block sends `Release`: the lease's observers lift the tasks' restrictions and stop the
actors, and each worker goes back to the allocator as soon as no code of the gang runs on it.

``gang.run`` has a lease of its own on all the members, and a trainer's lock on them becomes a
*turn*. A gang *lends* its members: requests from its block compete only with each other for them,
so runs and turns go one after another. A run or turn that outlasts its gang inherits the workers.

``launch`` is a run whose child processes replace themselves with the program. Once programs have
been signalled, the scheduler counts their exits as neither results nor failures.
"""
