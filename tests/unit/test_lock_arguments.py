"""The arguments that locks refuse."""

import pytest

from dask_gang import MultiLock, force_release


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: MultiLock([]), ValueError, "at least one name"),
        (lambda: MultiLock(None), TypeError, "iterable of names"),
        (lambda: MultiLock([["a"]]), TypeError, "unhashable"),
        (lambda: MultiLock([object()]), TypeError, "must be a string"),
        (lambda: MultiLock([float("nan")]), TypeError, "must be a string"),
        (lambda: MultiLock("a", "client"), TypeError, "distributed.Client"),
        (lambda: MultiLock("a", priority="high"), TypeError, "priority"),
        (lambda: MultiLock("a", ttl=0), ValueError, "ttl"),
        (lambda: MultiLock("a").acquire(timeout=-1), ValueError, "zero or more"),
        (lambda: MultiLock("a").acquire(timeout="soon"), ValueError, "200ms"),
        (lambda: MultiLock("a").acquire(False, 1), ValueError, "non-blocking"),
        (lambda: MultiLock("a").acquire(num_locks=0), ValueError, "at least 1"),
        (lambda: MultiLock("a").acquire(num_locks=1.5), TypeError, "integer"),
        (lambda: MultiLock(["a", "a"]).acquire(num_locks=2), ValueError, "1 distinct"),
        (lambda: force_release(3), TypeError, "status"),
    ],
)
def test_bad_arguments_need_no_cluster(call, error, text):
    with pytest.raises(error, match=text):
        call()
