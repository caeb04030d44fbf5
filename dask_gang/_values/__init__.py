"""Pickles users' values, and moves the large ones between processes.

| Module | Job |
|---|---|
| `pickling` | The one pickler. It gives *frames*: a pickle, and views of the value's buffers |
| `payload` | Values and exceptions that have to fit in a message |
| `pieces` | Gives each large frame an id, making it a *piece* that a `Reference` can list |
| `memory`, `segments` | The bytes of pieces, and the nameless files that share those on a host |
| `transport`, `chunks` | Borrowing, reading and writing pieces with a worker's handler |
| `holders` | The rule by which a piece crosses to each host once |
| `client`, `scheduler`, `worker` | The owner's end, the relay, and the worker's end |

A worker asks the *owner* of a call, usually a client, to `Supply` the pieces that it lacks, and to
`Collect` those of a result. The owner does the moving, because a client has no server. On one host
(machine) the receiver *borrows*: it opens the sender's file. Between hosts the bytes go straight to
the worker if the client can reach it, and else in chunks that the scheduler relays, a few at once.

A wait for a third worker lasts only as long as that one answers: see `transport.unless_frozen`.
"""
