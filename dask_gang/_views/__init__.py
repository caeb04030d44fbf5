"""Shows what the cluster holds and waits for. This is the top layer.

`scheduler` keeps the history and serves it as reports, a page, metrics and events. `client` asks
for the reports. Both read them into the objects of `model`, which `render` draws.
"""
