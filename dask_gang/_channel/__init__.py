"""How clients, the scheduler and workers talk, and how callers wait for an answer.

`stream` is the wire. `client`, `scheduler` and `worker` are its three ends. `bridge` gets callers
of any kind onto a client's loop, `scope` says on whose behalf code runs, and `payload` packs
users' objects.
"""
