"""How clients, the scheduler and workers talk. It knows nothing of the features.

`messages` is what travels and `stream` is the wire. `client`, `scheduler` and `worker` are its
three ends.
"""
