"""Pickles users' values, and moves the large ones between processes.

| Module | Job |
|---|---|
| `pickling` | The one pickler. It gives *frames*: a pickle, and views of the value's buffers |
| `payload` | Values and exceptions that have to fit in a message |
| `pieces` | Names the frames of a large value, so that a message needs only a `Reference` |
| `memory`, `segments` | Their bytes, and the nameless files in which a host shares those |
| `transport`, `chunks` | Borrowing, reading and writing pieces with a worker's handler |
| `holders` | The rule by which a piece crosses to each host once |
| `client`, `scheduler`, `worker` | The owner's end, the relay, and the worker's end |

A worker asks the owner of a value to `Supply` the pieces that it lacks, and to `Collect` those of
a result. The owner does the moving, because a client has no server. On one host the receiver opens
the sender's file. Between hosts the bytes go straight to the worker if the client can reach it, and
else in chunks that the scheduler relays, a few at a time.

A wait for a third worker lasts only as long as that one answers: see `transport.unless_frozen`.
"""
