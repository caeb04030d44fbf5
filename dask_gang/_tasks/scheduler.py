from dask_gang._channel.scheduler import Service


class TaskService(Service):
    pass
