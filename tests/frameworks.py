"""Tiny trainings with each framework. Each returns its weights, also under plain Python."""

import os
import signal
import tempfile
import time
from contextlib import nullcontext

import numpy as np

from dask_gang import Folder, current_rank

EPOCHS, ROWS, BATCH = 3, 12, 6
X = np.random.default_rng(0).random((ROWS, 4), dtype="f4")


def size():
    return 1 if current_rank() is None else current_rank().size


def die(epoch, victim):
    """In the second epoch of the first attempt, the last rank kills itself or a worker.

    With "wait", the ranks wait there until they are preempted.
    """
    rank = current_rank()
    if victim == "wait":
        while epoch == 1 and rank.attempt == 0 and not rank.preempted:
            time.sleep(0.01)
    elif victim is not None and epoch == 1 and rank.attempt == 0:
        rank.barrier()  # The first epoch's checkpoint has been stored.
        if rank.index == rank.size - 1:
            os.kill(victim(), signal.SIGKILL)
        while not rank.cancelled:
            time.sleep(0.01)
        rank.barrier()  # It raises.


def flat(model):
    return np.concatenate([one.detach().numpy().ravel() for one in model.parameters()])


def network():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))


def error(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def lightning(to=None, victim=None, rate=0.05, plain=False, strategy="auto"):
    import lightning as L
    import torch

    from dask_gang.lightning import Trainer

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def on_train_epoch_start(self):
            die(self.current_epoch, victim)

        def training_step(self, x, _):
            loss = error(self.net, x)
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), rate, momentum=0.5)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"max_epochs": EPOCHS, "accelerator": "cpu", **dict.fromkeys(quiet, False)}
    trainer = L.Trainer(**options) if plain else Trainer(to=to, strategy=strategy, **options)
    # Without a sampler of ours, Lightning shuffles on several ranks and not on one.
    sampler = torch.utils.data.DistributedSampler(X, size(), trainer.global_rank)
    trainer.fit(model := Module(), torch.utils.data.DataLoader(X, BATCH // size(), sampler=sampler))
    return flat(model)


def transformers(to=None, victim=None, rate=0.05):
    import torch
    import transformers as hf

    from dask_gang.transformers import train

    class Dying(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            die(state.global_step - 2, victim)

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 10}
    exact = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = hf.BertConfig(num_hidden_layers=1, num_labels=1, **sizes, **exact)
    model = hf.BertForSequenceClassification(config)
    rows = [{"input_ids": (x * 10).astype(int).tolist(), "labels": float(x.sum())} for x in X]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=5,
            per_device_train_batch_size=BATCH // size(),
            learning_rate=rate,
            optim="sgd",
            max_grad_norm=1e9,  # Clipping would hide a wrong scale of the gradients.
            logging_steps=1,
            save_steps=1,
            disable_tqdm=True,
            report_to="none",
            use_cpu=current_rank() is None,
        )
        train(hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Dying()]), to=to)
    return flat(model)


def language_model(rank, folder, **options):
    """Its loss, unlike BERT's, is a sum over the count of labels, which differs between ranks."""
    import torch
    import transformers as hf

    from dask_gang.transformers import train

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 10}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes))
    tokens = (X * 10).astype(int).tolist()
    rows = [
        {"input_ids": row, "labels": row[: 2 + index % 3] + [-100] * (2 - index % 3)}
        for index, row in enumerate(tokens)
    ]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=BATCH // size(),
        learning_rate=0.5,
        optim="sgd",
        max_grad_norm=1e9,
        disable_tqdm=True,
        report_to="none",
        use_cpu=rank is None,
        **options,
    )
    train(hf.Trainer(model, arguments, train_dataset=rows))
    return flat(model)


def accelerate(rank=None, victim=None):
    import torch
    from accelerate import Accelerator

    accelerator, model = Accelerator(), network()
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    loader = torch.utils.data.DataLoader(X, BATCH // size())
    model, optimiser, loader = accelerator.prepare(model, optimiser, loader)
    first = 0
    if rank and rank.checkpoint:
        accelerator.load_state(rank.checkpoint)
        first = int((rank.checkpoint / "epochs").read_text())
    for epoch in range(first, EPOCHS):
        die(epoch, victim)
        for x in loader:
            optimiser.zero_grad()
            accelerator.backward(loss := error(model, x))
            optimiser.step()
        if rank:
            with tempfile.TemporaryDirectory() as folder:
                (accelerator.save_state(folder) / "epochs").write_text(str(epoch + 1))
                rank.report({"loss": loss.item()}, Folder(folder))
    return flat(model)


def fsdp(rank=None, victim=None):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    with rank.torch_group() if rank else nullcontext():
        model = fully_shard(network()) if rank else network()
        optimiser = torch.optim.Adam(model.parameters(), 0.05)

        def state(epochs):
            weights, moments = get_state_dict(model, optimiser)
            return {"weights": weights, "moments": moments, "epochs": epochs}

        first = 0
        if rank and rank.checkpoint:
            dcp.load(saved := state(0), checkpoint_id=rank.checkpoint)
            weights, moments, first = saved.values()
            set_state_dict(model, optimiser, model_state_dict=weights, optim_state_dict=moments)
        for epoch in range(first, EPOCHS):
            die(epoch, victim)
            for x in torch.tensor(X).split(BATCH):
                optimiser.zero_grad()
                (loss := error(model, x.chunk(size())[rank.index if rank else 0])).backward()
                optimiser.step()
            if rank:
                with tempfile.TemporaryDirectory() as folder:
                    dcp.save(state(epoch + 1), checkpoint_id=folder)
                    rank.report({"loss": loss.item()}, Folder(folder))
        if rank:
            model.unshard()
        return flat(model)


def jax(rank=None, victim=None):
    import jax

    with rank.jax_group() if rank else nullcontext():
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
        x = jax.make_array_from_callback(X.shape, rows, X.__getitem__)
        step = jax.jit(jax.value_and_grad(lambda w, x: ((x @ w - x.sum(1)) ** 2).mean()))
        first, weights = (rank and rank.checkpoint) or (0, np.zeros(4, "f4"))
        for epoch in range(first, EPOCHS):
            die(epoch, victim)
            loss, gradient = step(weights, x)
            weights = weights - 0.1 * np.asarray(gradient)
            if rank:
                rank.report({"loss": float(loss)}, None if rank.index else (epoch + 1, weights))
        assert jax.process_count() == size()
        return weights
