"""The questions behind `status` and `timeline`. An answer has the fields of a class of `model`."""

from dask_gang._channel.messages import Question


class GetStatus(Question[dict[str, object]]):
    #: The most holders, and the most waiters, to list.
    limit: int | None = None


class GetTimeline(Question[dict[str, object]]):
    last: float | None


class GetFitness(Question[tuple[list[str], dict[str, str], list[str]]]):
    """The workers that have the plugin, what is wrong with the unfit ones, and all the others."""
