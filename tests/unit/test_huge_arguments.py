"""Numbers and names that are too large for a float, a message or a recursion."""

from fractions import Fraction
from functools import reduce

import pytest
from cases import slow

from dask_gang import MultiLock, Pool, reserve, spawn, submit_gang, timeline
from dask_gang.trials import ASHA

CALLS = {
    "size": lambda n: reserve(n),
    "workers": lambda n: reserve(workers=[n]),
    "name in workers": lambda n: spawn.options(workers=n),
    "priority": lambda n: reserve(1, priority=Fraction(n)),
    "timeout": lambda n: MultiLock("a").acquire(timeout=n),
    "resources": lambda n: reserve(1, resources={"GPU": n}),
    "exclusive": lambda n: reserve(1, exclusive=n),
    "ttl": lambda n: MultiLock("a", ttl=n),
    "name": lambda n: MultiLock([("a", n)]),
    "num_locks": lambda n: MultiLock("a").acquire(num_locks=n),
    "retries": lambda n: submit_gang(print, retries=n),
    "buffer": lambda n: Pool(dict, buffer=n),
    "last": lambda n: timeline(last=n),
    "reduction_factor": lambda n: ASHA(reduction_factor=n),
}


@pytest.mark.parametrize("digits", [400, 5000])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("argument", CALLS)
def test_a_huge_integer_is_refused_by_name(argument, sign, digits):
    with pytest.raises((TypeError, ValueError), match=argument):
        CALLS[argument](sign * 10**digits)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (reduce(lambda name, _: (name,), range(101), 1), "100 deep"),
        (reduce(lambda name, _: (name,), range(5000), 1), "100 deep"),
        slow(reduce(lambda name, _: (name, name), range(90), 1), "1,048,576"),
        ("x" * (2**20 + 1), "1,048,576"),
    ],
    ids=["deep", "deeper", "repeats itself", "long"],
)
def test_a_name_beyond_the_limits_is_refused(name, text):
    with pytest.raises(ValueError, match=text) as caught:
        MultiLock([name])
    assert len(str(caught.value)) < 1000
