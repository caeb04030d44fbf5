"""Large tensors as arguments, results and values of collectives."""

import pytest

from dask_gang import reserve
from dask_gang._values import pickling, pieces

torch = pytest.importorskip("torch")


def grid():
    return torch.arange(2.0**19).reshape(2**9, -1) % 100


TENSORS = {
    "plain": grid,
    "a part": lambda: grid()[100:],
    "turned": lambda: grid().T,
    "a column": lambda: grid().reshape(1, -1).T,
    "repeated": lambda: grid()[0].expand(2**9, -1),
    "booleans": lambda: grid() > 50,
    "half": lambda: grid().half(),
    "bfloat16": lambda: grid().bfloat16(),
    "conjugate": lambda: (grid() * 1j).conj(),
    "negated": lambda: torch._neg_view(grid()),
    "with gradients": lambda: grid().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(grid()),
    "sparse": lambda: grid().to_sparse(),
    "of inference": torch.inference_mode()(grid),
}


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_tensor_arrives_equal(name, snapshot):
    tensor = TENSORS[name]()
    data = pickling.split([tensor, tensor], "it")
    if not isinstance(data, bytes):
        bulk = pieces.name(data, snapshot)
        data = bulk.reference.frames([piece.block for piece in bulk.pieces])
    first, second = pickling.unsplit(data)
    torch.testing.assert_close(first, tensor, rtol=0, atol=0)
    assert first is second and type(first) is type(tensor)
    assert first.requires_grad == tensor.requires_grad


def test_sending_neither_copies_a_tensor_nor_keeps_it_from_being_resized():
    tensor = grid()
    (buffer,) = pickling.split(tensor, "it").buffers
    tensor[0, 0] = 7
    assert buffer.cast("f")[0] == 7
    del buffer
    assert len(tensor.resize_(2**20)) == 2**20


def test_a_tensor_keeps_its_attributes():
    (tensor := grid()).unit = "m"
    assert pickling.unsplit(pickling.split(tensor, "it")).unit == "m"


def test_each_rank_trains_a_model_of_its_own(client):
    def train(rank, model):
        model(torch.full((512,), rank.index + 1.0)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return rank.allgather(model.weight.detach())

    model = torch.nn.Linear(512, 1024)
    before = model.weight.detach().clone()
    with reserve(2) as gang:
        for weights in gang.run(train, model):
            torch.testing.assert_close(weights, [before - 1, before - 2])
    assert torch.equal(model.weight, before)
