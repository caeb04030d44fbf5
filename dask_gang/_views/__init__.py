"""Shows what the cluster holds and waits for.

`scheduler` keeps the history and serves it as reports, a page, metrics and events. `client` asks
for the reports. Both read them into the objects of `model`, which are drawn as tables or a `chart`.
"""
