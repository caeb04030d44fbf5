from dask_gang._channel.worker import WorkerService


class ActorHost(WorkerService):
    pass
