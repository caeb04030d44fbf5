from dask_gang._channel.scheduler import Service


class ActorService(Service):
    pass
