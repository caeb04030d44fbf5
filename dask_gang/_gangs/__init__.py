"""Gangs: leases on workers, and the work that runs under them. The folders say where.

`reserve` opens a lease with the caller as its owner, whose context then has a `Block`. Each graph
that is submitted in it is annotated with the gang's id, and `ConfinementService` restricts its
tasks to the members. Gangs that need the same of a worker share a *group* of the allocator, which
`ReservationService` keeps in step with the cluster. Leaving the block sends `Release`: observers
let go of the tasks and stop the actors, and each worker goes back to the allocator as soon as
nothing occupies it.

``gang.run`` has a lease of its own on all the members, and a trainer's lock becomes a *turn*. A
gang *lends* its names: requests from its block compete for private copies of them, so runs and
turns take the members one after another. One that outlasts its gang inherits the real names.

``launch`` is a run whose children replace themselves with the program. Once programs have been
signalled, the scheduler takes their exits for neither results nor failures. It collects the port
and the devices for torchrun's variables one run ahead.
"""
