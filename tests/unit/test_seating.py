"""``LOCAL_RANK`` selects a rank's own GPU."""

import pytest

from dask_gang._gangs.seating import seat_of


def seats(lists, is_share=False, each=1, hosts=None):
    hosts = hosts or "a" * len(lists)
    addresses = [f"tcp://{host}:{port}" for port, host in enumerate(hosts, 1)]
    devices = {a: (list(text), is_share) for a, text in zip(addresses, lists, strict=True)}
    members = [address for address in addresses for _ in range(each)]
    found = [seat_of(index, members, devices) for index in range(len(members))]
    return [(seat.local_index, "".join(seat.visible)) for seat in found]


@pytest.mark.parametrize("lists", [["", "", ""], ["012", "012", "012"]])
def test_equal_lists_stay_as_under_torchrun(lists):
    assert seats(lists, hosts="aba") == [(0, ""), (0, ""), (1, "")]


def test_rotated_lists_become_one():
    assert seats(["1230", "3012"]) == [(0, "1302"), (1, "1302")]
    assert seats(["01", "10", "10"], hosts="aab") == [(0, "01"), (1, "01"), (0, "")]


def test_shares_show_only_the_devices_of_the_gang():
    assert seats(["2", "5"], is_share=True) == [(0, "25"), (1, "25")]
    assert seats(["01", "23"], is_share=True) == [(0, "021"), (1, "023")]


def test_the_ranks_of_a_worker_divide_its_devices_or_share_them():
    assert seats(["01", "23"], each=2) == [(index, "0123") for index in range(4)]
    assert seats(["4", "6"], is_share=True, each=2) == [(0, "46")] * 2 + [(1, "46")] * 2
