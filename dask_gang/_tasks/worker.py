from dask_gang._channel.worker import WorkerService


class TaskRuntime(WorkerService):
    pass
