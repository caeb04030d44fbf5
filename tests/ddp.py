"""A small training with PyTorch's DDP, with fixed seeds and a checkpoint after every epoch."""

import time

from distributed import Event

EPOCHS = 6


def train(rank, stop=None):
    """With ``stop``, rank 1 of attempt 0 sets that event within epoch 3, and goes no further."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    model = model.double()
    x = torch.randn(120, 4).double()
    y = x.sum(1, keepdim=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    attempts = []
    if (saved := rank.checkpoint) is not None:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        attempts = saved["attempts"]
    with rank.torch_group():
        forward = torch.nn.parallel.DistributedDataParallel(model)
        # DDP reorders its buckets after the first step, which changes the rounding of the sums.
        forward(x).sum().backward()
        for epoch in range(len(attempts), EPOCHS):
            order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch))
            for step, rows in enumerate(order[rank.index :: rank.size].split(10)):
                if stop and (rank.attempt, rank.index, epoch, step) == (0, 1, 3, 2):
                    Event(f"{stop} reached").set()
                    while not rank.cancelled:
                        time.sleep(0.01)
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(forward(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
            attempts.append(rank.attempt)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state = {**state, "attempts": attempts} if rank.index == 0 else None
            rank.report({"epoch": epoch, "loss": loss}, checkpoint=state)
    return [parameter.tolist() for parameter in model.parameters()]
